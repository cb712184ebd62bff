#include "kernels/cuda/experts/experts.h"

#include <algorithm>
#include <array>

#include "base/status.h"

namespace bitsift::gpu {
namespace {

constexpr ScratchArray<int32_t> kPairTokens{{"the experts' tokens"}};
constexpr ScratchArray<int32_t> kRoutePairs{{"the routes' pairs"}};
constexpr ScratchArray<Pass> kPassList{{"the experts' passes"}};
constexpr ScratchArray<float> kHidden{{"the experts' hidden values"}};  // [pairs][gate rows]
constexpr ScratchArray<float> kOutputs{{"the experts' outputs"}};       // [pairs][down rows]

// Up to this many tokens, all the pairs of an expert are one pass, which reads it once.
constexpr int kOnePassTokens = 16;

// Each expert that is visited ends with one pass that is not full.
int MostPasses(int64_t pairs, int experts, int pass_tokens) {
  return std::min<int64_t>(pairs, experts + pairs / pass_tokens);
}

std::array<const Weights*, kExpertStacks> StacksOf(const ExpertWeights& weights) {
  return {weights.gate, weights.up, weights.down};
}

PackedMatrix MatrixOf(const Weights* stack) {
  return stack != nullptr ? PackedWeights::Of(stack) : PackedMatrix{};
}

void RunOnePrecision(const Device& device, const ExpertsOp& op, Precision precision) {
  const Scratch& scratch = device.scratch;
  const auto [gate, up, down] = op.weights;
  const bool mixed = up != nullptr && up->format() != gate->format();
  const ExpertLayer layer = device.cached_experts->LayerOf(op.weights);
  const int count = op.tokens * op.routes.choices;
  TokenExpertPairs pairs{scratch[kPairTokens].data(), scratch[kRoutePairs].data(),
                         scratch[kPassList].data(), mixed ? kPassLists : kUpPasses};
  pairs.pass_tokens = PassTokens(device.queue, op.tokens, op.routes.choices, layer.experts());
  pairs.most_passes = MostPasses(count, layer.experts(), pairs.pass_tokens);
  LaunchSortPairs(device.queue, op, layer, pairs);
  const auto passes = [&](PassList list) {
    return Passes{pairs.List(list), pairs.most_passes, pairs.pass_tokens};
  };

  float* const hidden = scratch[kHidden].data();
  LinearOp first{.tokens = count,
                 .input = op.input,
                 .input_rows = pairs.tokens,
                 .norm = op.norm,
                 .weights = {gate},
                 .bias = op.input_bias,
                 .activation = op.activation,
                 .output = hidden};
  if (mixed) {
    // The gate's GEMM then replaces each of these outputs with its product.
    LinearOp partner = first;
    partner.weights = {up};
    partner.activation = Activation::kNone;
    if (partner.bias != nullptr) partner.bias += gate->rows();
    RunGroupedGemm(device, partner, precision, passes(kUpPasses));
  } else if (up != nullptr) {
    first.weights = {gate, up};
    first.gated = true;
  }
  RunGroupedGemm(device, first, precision, passes(kGatePasses), mixed ? hidden : nullptr);

  float* const outputs = scratch[kOutputs].data();
  RunGroupedGemm(device,
                 {.tokens = count,
                  .input = hidden,
                  .weights = {down},
                  .bias = op.output_bias,
                  .output = outputs,
                  .scale = op.scale},
                 precision, passes(kDownPasses));
  LaunchCombinePairs(device.queue, op, pairs, outputs);
}

void RunEachPrecision(const Device& device, const ExpertsOp& op) {
  const auto has_planes = [](const Weights* stack) {
    return stack != nullptr && stack->format().codec == Codec::kInt4Plus4;
  };
  ExpertsOp coarse = op;
  coarse.tokens = std::ranges::any_of(StacksOf(op.weights), has_planes) ? op.coarse_tokens : 0;
  if (coarse.tokens > 0) RunOnePrecision(device, coarse, Precision::kCoarse);

  ExpertsOp full = op;
  const int64_t done = coarse.tokens;
  full.tokens -= done;
  full.input += done * op.weights.gate->columns();
  full.output += done * op.weights.gate->columns();
  full.routes.experts += done * op.routes.choices;
  full.routes.weights += done * op.routes.choices;
  if (full.tokens > 0) RunOnePrecision(device, full, Precision::kFull);
}

}  // namespace

int PassTokens(const Queue& queue, int tokens, int choices, int experts) {
  // Routes are uneven, so a pass has room for twice an expert's share.
  const int share = std::max(kOnePassTokens, 2 * tokens * choices / experts);
  return ChoosePassKernel(queue, tokens <= kOnePassTokens ? tokens : share).block_tokens;
}

absl::StatusOr<int> CachedExperts::Add(const Queue& queue, std::span<const ExpertWeights> layers,
                                       int64_t bytes) {
  if (layers.empty()) return Invalid("there are no experts to cache");
  RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(queue.stream), "running queued work"));
  ExpertCache cache;
  const auto memory = std::make_shared<DeviceArrays>();
  // Layers may differ in format, and a slot holds any of their experts.
  for (const ExpertWeights& layer : layers) {
    int64_t expert_bytes = 0;
    for (const Weights* stack : StacksOf(layer)) expert_bytes += MatrixOf(stack).slice_bytes;
    cache.slot_bytes = std::max(cache.slot_bytes, expert_bytes);
  }
  const int experts = layers[0].gate->slices();
  const int64_t all_experts = experts * std::ssize(layers);
  cache.slots = std::min(bytes / cache.slot_bytes, all_experts);
  if (cache.slots < 1) {
    return Invalid("an expert cache must hold at least one expert, of %d MiB",
                   CeilDiv(cache.slot_bytes, 1 << 20));
  }

  // Every byte of kNone is all ones.
  const auto filled = [&]<typename T>(T*& array, int64_t count, int byte) {
    array = memory->Allocate<T>(count);
    if (array != nullptr) cudaMemsetAsync(array, byte, count * sizeof(T), queue.stream);
  };
  cache.memory = memory->Allocate<std::byte>(cache.slots * cache.slot_bytes);
  cache.fills = memory->Allocate<ExpertCache::Fill>(experts);
  filled(cache.slots_of, all_experts, 0xFF);
  filled(cache.owners, cache.slots, 0xFF);
  filled(cache.last_uses, cache.slots, 0);
  filled(cache.clock, 1, 0);
  RETURN_IF_ERROR(memory->status());
  RETURN_IF_ERROR(CudaStatus(cudaGetLastError(), "clearing the expert cache"));
  for (size_t i = 0; i < layers.size(); ++i)
    layers_[layers[i].gate] = {cache, static_cast<int>(i) * experts, memory};
  return cache.slots;
}

ExpertLayer CachedExperts::LayerOf(const ExpertWeights& weights) const {
  ExpertLayer layer;
  std::ranges::transform(StacksOf(weights), layer.stacks, MatrixOf);
  if (const auto cached = layers_.find(weights.gate); cached != layers_.end()) {
    layer.cache = cached->second.cache;
    layer.first_expert = cached->second.first_expert;
  }
  return layer;
}

template <>
void Plan(const Device& /*device*/, const RouteOp& /*op*/, ScratchSizes& /*sizes*/) {}

template <>
void Run(Device& device, const RouteOp& op) {
  device.Enqueue(op.tokens, "routing", [&](const Queue& queue) { LaunchRoute(queue, op); });
}

template <>
void Plan(const Device& device, const ExpertsOp& op, ScratchSizes& sizes) {
  const Weights& gate = *op.weights.gate;
  const int64_t pairs = int64_t{op.tokens} * op.routes.choices;
  const int least_pass_tokens = ChoosePassKernel(device.queue, 1).block_tokens;
  PlanFusedGemm(device.queue, pairs, std::max(gate.columns(), gate.rows()), sizes);
  sizes.Need(kPairTokens, pairs);
  sizes.Need(kRoutePairs, pairs);
  sizes.Need(kPassList, int64_t{kPassLists} * MostPasses(pairs, gate.slices(), least_pass_tokens));
  sizes.Need(kHidden, pairs * gate.rows());
  sizes.Need(kOutputs, pairs * gate.columns());
}

template <>
void Run(Device& device, const ExpertsOp& op) {
  device.Enqueue(op.tokens, "starting experts",
                 [&](const Queue& /*queue*/) { RunEachPrecision(device, op); });
}

}  // namespace bitsift::gpu
