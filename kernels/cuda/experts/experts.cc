#include "kernels/cuda/experts/experts.h"

#include <algorithm>
#include <array>

#include "base/status.h"
#include "kernels/cuda/weights/common_formats.h"

namespace bitsift::gpu {
namespace {

constexpr ScratchArray<int32_t> kPairTokens{{"the experts' tokens"}};
constexpr ScratchArray<float> kPairWeights{{"the experts' weights"}};
constexpr ScratchArray<int> kUsedPasses{{"the number of the experts' passes"}};
constexpr ScratchArray<unsigned> kDispatchArrivals{{"the router's counter", true}};
constexpr ScratchArray<int32_t> kRoutePairs{{"the routes' pairs"}};
constexpr ScratchArray<Pass> kPassList{{"the experts' passes"}};
constexpr ScratchArray<float> kHidden{{"the experts' hidden values"}};  // [pairs][gate rows]
constexpr ScratchArray<float> kOutputs{{"the experts' outputs"}};       // [pairs][down rows]

// Each expert that is visited ends with one pass that is not full, and may start with another.
int MostPasses(int64_t pairs, int experts, int pass_tokens, int alignment) {
  return std::min<int64_t>(pairs,
                           experts + (pairs + int64_t{experts} * (alignment - 1)) / pass_tokens);
}

std::array<const Weights*, kExpertStacks> StacksOf(const ExpertWeights& weights) {
  return {weights.gate, weights.up, weights.down};
}

PackedMatrix MatrixOf(const Weights* stack) {
  return stack != nullptr ? PackedWeights::Of(stack) : PackedMatrix{};
}

// For an operation whose tokens are all coarse, or none.
GemmCase CaseOf(const ExpertsOp& op) {
  const Weights* gate = op.weights.gate;
  const auto is_common = [](const Weights* stack) {
    return stack == nullptr || IsCommon(PackedWeights::FormatOf(stack));
  };
  return {{PackedWeights::FormatOf(gate), gate->rows(), gate->columns(), op.tokens},
          op.coarse_tokens > 0,
          gate->slices(),
          op.routes.choices,
          std::ranges::all_of(StacksOf(op.weights), is_common)};
}

// Visits the operation's coarse tokens and then the others, if there are any.
void ForEachPrecision(const ExpertsOp& op, absl::FunctionRef<void(const ExpertsOp&)> visit) {
  const auto has_planes = [](const Weights* stack) {
    return stack != nullptr && stack->format().codec == Codec::kInt4Plus4;
  };
  ExpertsOp coarse = op;
  coarse.tokens = std::ranges::any_of(StacksOf(op.weights), has_planes) ? op.coarse_tokens : 0;
  if (coarse.tokens > 0) visit(coarse);

  ExpertsOp full = op;
  const int64_t done = coarse.tokens;
  full.tokens -= done;
  full.coarse_tokens = 0;
  full.input += done * op.weights.gate->columns();
  full.output += done * op.weights.gate->columns();
  full.routes.experts += done * op.routes.choices;
  full.routes.weights += done * op.routes.choices;
  if (full.tokens > 0) visit(full);
}

// The kernels of an operation whose tokens are all coarse, or none.
class ExpertsRun {
 public:
  ExpertsRun(const Device& device, const ExpertsOp& op)
      : device_(device), op_(op), choice_(device.plan.Choose(device.queue, CaseOf(op))) {
    const Scratch& scratch = device.scratch;
    const int alignment = choice_.kernel == GemmKernel::kHopper ? kSwizzleTokens : 1;
    dispatch_ = {.routes = op.routes,
                 .tokens = op.tokens,
                 .layer = device.cached_experts->LayerOf(op.weights),
                 .pairs = {.tokens = scratch[kPairTokens].data(),
                           .weights = scratch[kPairWeights].data(),
                           .places = scratch[kRoutePairs].data(),
                           .passes = scratch[kPassList].data(),
                           .used_passes = scratch[kUsedPasses].data(),
                           .lists = is_mixed() ? kPassLists : kUpPasses,
                           .pass_tokens = choice_.block_tokens,
                           .alignment = alignment,
                           .most_passes = MostPasses(pairs(), op.weights.gate->slices(),
                                                     choice_.block_tokens, alignment)},
                 .arrivals = scratch[kDispatchArrivals].data()};
  }

  // `route`, and the router before it, are optional.
  void Run(const LinearOp* router = nullptr, const RouteOp& route = {}) {
    dispatch_.route = route;
    if (const auto gemm = router != nullptr ? AsOneGemm(device_, *router) : std::nullopt) {
      LaunchRouterGemm(device_.queue, *gemm, WorkspaceOf(device_), dispatch_);
    } else {
      LaunchDispatch(device_.queue, dispatch_);
    }
    if (dispatch_.layer.cache.slots > 0) LaunchFillSlots(device_.queue, dispatch_);
    MultiplyInputs();
    MultiplyOutputs();
  }

 private:
  int pairs() const { return op_.tokens * op_.routes.choices; }
  float* hidden() const { return device_.scratch[kHidden].data(); }

  bool is_mixed() const {
    const auto [gate, up, down] = op_.weights;
    return up != nullptr && PackedWeights::FormatOf(up) != PackedWeights::FormatOf(gate);
  }

  void Multiply(const LinearOp& linear, PassList list, Grouping grouping = {}) const {
    grouping.choice = choice_;
    const TokenExpertPairs& pairs = dispatch_.pairs;
    RunGroupedGemm(device_, linear, op_.coarse_tokens > 0 ? Precision::kCoarse : Precision::kFull,
                   {.list = pairs.List(list),
                    .count = pairs.most_passes,
                    .most_tokens = std::min(pairs.pass_tokens, op_.tokens),
                    .used = pairs.used_passes,
                    .are_settled = list == kDownPasses,
                    .of_one_token = op_.tokens == 1,
                    .may_share_slices = op_.tokens > pairs.pass_tokens},
                   grouping);
  }

  void MultiplyInputs() const {
    const auto [gate, up, down] = op_.weights;
    LinearOp linear{.tokens = pairs(),
                    .input = op_.input,
                    .input_rows = dispatch_.pairs.tokens,
                    .norm = op_.norm,
                    .weights = {gate},
                    .bias = op_.input_bias,
                    .activation = op_.activation,
                    .output = hidden()};
    if (is_mixed()) {
      // The gate's GEMM then replaces each of these outputs with its product.
      LinearOp partner = linear;
      partner.weights = {up};
      partner.activation = Activation::kNone;
      if (partner.bias != nullptr) partner.bias += gate->rows();
      Multiply(partner, kUpPasses);
    } else if (up != nullptr) {
      linear.weights = {gate, up};
      linear.gated = true;
    }
    Multiply(linear, kGatePasses, {.ups = is_mixed() ? hidden() : nullptr});
  }

  void MultiplyOutputs() const {
    LinearOp linear{.tokens = pairs(),
                    .input = hidden(),
                    .weights = {op_.weights.down},
                    .bias = op_.output_bias,
                    .output = device_.scratch[kOutputs].data(),
                    .scale = op_.scale};
    // Only a small batch's sums all fit in a block's shared memory.
    if (choice_.kernel == GemmKernel::kSmallBatch && op_.tokens <= choice_.block_tokens) {
      linear.accumulate = op_.accumulate;
      linear.output = op_.output;
      return Multiply(linear, kDownPasses,
                      {.combine = {op_.tokens, dispatch_.pairs.tokens, dispatch_.pairs.weights}});
    }
    Multiply(linear, kDownPasses);
    LaunchCombinePairs(device_.queue, op_, dispatch_.pairs, linear.output);
  }

  const Device& device_;
  const ExpertsOp& op_;
  const KernelChoice choice_;
  Dispatch dispatch_;
};

}  // namespace

std::vector<GemmCase> CasesOf(const Device& /*device*/, const ExpertsOp& op) {
  std::vector<GemmCase> cases;
  ForEachPrecision(op, [&](const ExpertsOp& part) { cases.push_back(CaseOf(part)); });
  return cases;
}

bool CanDispatchWith(const Device& device, const RouteOp& route, const ExpertsOp& experts) {
  return route.routes == experts.routes && route.tokens == experts.tokens &&
         CasesOf(device, experts).size() == 1;
}

bool IsRouterOf(const Device& device, const LinearOp& linear, const RouteOp& route) {
  if (linear.output != route.logits || linear.tokens != route.tokens || linear.accumulate)
    return false;
  const std::optional<Gemm> gemm = AsOneGemm(device, linear);
  return gemm && IsPlainRouter(*gemm);
}

void RunRoutedExperts(Device& device, const LinearOp* router, const RouteOp& route,
                      const ExpertsOp& experts) {
  device.Enqueue(experts.tokens, "starting experts", [&](const Queue& /*queue*/) {
    ForEachPrecision(experts,
                     [&](const ExpertsOp& all) { ExpertsRun(device, all).Run(router, route); });
  });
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
  device.Enqueue(op.tokens, "routing",
                 [&](const Queue& queue) { LaunchDispatch(queue, {.route = op}); });
}

template <>
void Plan(const Device& device, const ExpertsOp& op, ScratchSizes& sizes) {
  const Weights& gate = *op.weights.gate;
  const int64_t pairs = int64_t{op.tokens} * op.routes.choices;
  PlanFusedGemm(device.queue, pairs, std::max(gate.columns(), gate.rows()), sizes);
  sizes.Need(kPairTokens, pairs);
  sizes.Need(kPairWeights, pairs);
  sizes.Need(kUsedPasses, 1);
  sizes.Need(kDispatchArrivals, 1);
  sizes.Need(kRoutePairs, pairs);
  sizes.Need(kPassList, int64_t{kPassLists} *
                            MostPasses(pairs, gate.slices(), kSwizzleTokens, kSwizzleTokens));
  sizes.Need(kHidden, pairs * gate.rows());
  sizes.Need(kOutputs, pairs * gate.columns());
}

template <>
void Run(Device& device, const ExpertsOp& op) {
  device.Enqueue(op.tokens, "starting experts", [&](const Queue& /*queue*/) {
    ForEachPrecision(op, [&](const ExpertsOp& part) { ExpertsRun(device, part).Run(); });
  });
}

}  // namespace bitsift::gpu
