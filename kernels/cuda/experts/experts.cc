#include "kernels/cuda/experts/experts.h"

#include <algorithm>
#include <array>

#include "base/status.h"

namespace bitsift::gpu {
namespace {

// Up to this many tokens, all the visits of an expert are one pass, which reads it once.
constexpr int kSmallBatch = 16;

// Each expert that is visited ends with one pass that is not full.
int MostPasses(int64_t visits, int experts, int pass_tokens) {
  return std::min<int64_t>(visits, experts + visits / pass_tokens);
}

std::array<const Weights*, kExpertStacks> StacksOf(const ExpertWeights& weights) {
  return {weights.gate, weights.up, weights.down};
}

}  // namespace

int PassTokens(const Queue& queue, int tokens, int choices, int experts) {
  // Routes are uneven, so a pass has room for twice an expert's share.
  const int share = std::max(kSmallBatch, 2 * tokens * choices / experts);
  return ChoosePassKernel(queue, tokens <= kSmallBatch ? tokens : share).block_tokens;
}

void ExpertsRunner::Reserve(const Queue& queue, const Limits& limits, ScratchAllocator& scratch) {
  queue_ = queue;
  const int64_t visits = int64_t{limits.tokens} * limits.expert_choices;
  visits_ = {.tokens = scratch.Allocate<int32_t>(visits),
             .places = scratch.Allocate<int32_t>(visits),
             .passes = scratch.Allocate<Pass>(
                 int64_t{2} *
                 MostPasses(visits, limits.experts, ChoosePassKernel(queue, 1).block_tokens))};
  hidden_ = scratch.Allocate<float>(visits * limits.expert_size);
  outputs_ = scratch.Allocate<float>(visits * limits.expert_inputs);
}

absl::StatusOr<int> ExpertsRunner::Cache(const Queue& queue, std::span<const ExpertWeights> layers,
                                         int64_t bytes) {
  if (layers.empty()) return Invalid("there are no experts to cache");
  RETURN_IF_ERROR(CudaStatus(cudaStreamSynchronize(queue.stream), "running queued work"));
  first_experts_.clear();
  cache_memory_ = {};
  cache_ = {};
  // Layers may differ in format, and a slot holds any of their experts.
  for (const ExpertWeights& layer : layers) {
    int64_t expert_bytes = 0;
    for (const Weights* stack : StacksOf(layer))
      expert_bytes += PackedWeights::Of(stack).slice_bytes;
    cache_.slot_bytes = std::max(cache_.slot_bytes, expert_bytes);
  }
  const int experts = layers[0].gate->slices();
  const int64_t all_experts = experts * std::ssize(layers);
  cache_.slots = std::min(bytes / cache_.slot_bytes, all_experts);
  if (cache_.slots < 1) {
    return Invalid("an expert cache must hold at least one expert, of %d MiB",
                   CeilDiv(cache_.slot_bytes, 1 << 20));
  }

  // Every byte of kNone is all ones.
  const auto filled = [&]<typename T>(T*& array, int64_t count, int byte) {
    array = cache_memory_.Allocate<T>(count);
    if (array != nullptr) cudaMemsetAsync(array, byte, count * sizeof(T), queue.stream);
  };
  cache_.memory = cache_memory_.Allocate<std::byte>(cache_.slots * cache_.slot_bytes);
  cache_.fills = cache_memory_.Allocate<ExpertCache::Fill>(experts);
  filled(cache_.slots_of, all_experts, 0xFF);
  filled(cache_.owners, cache_.slots, 0xFF);
  filled(cache_.last_uses, cache_.slots, 0);
  filled(cache_.clock, 1, 0);
  RETURN_IF_ERROR(cache_memory_.status());
  RETURN_IF_ERROR(CudaStatus(cudaGetLastError(), "clearing the expert cache"));
  for (size_t i = 0; i < layers.size(); ++i) first_experts_[layers[i].gate] = i * experts;
  return cache_.slots;
}

void ExpertsRunner::Run(const ExpertsOp& op, const LinearRunner& linear) const {
  const auto has_planes = [](const Weights* stack) {
    return stack->format().codec == Codec::kInt4Plus4;
  };
  ExpertsOp coarse = op;
  coarse.tokens = std::ranges::any_of(StacksOf(op.weights), has_planes) ? op.coarse_tokens : 0;
  if (coarse.tokens > 0) RunOnePrecision(coarse, Precision::kCoarse, linear);

  ExpertsOp full = op;
  const int64_t done = coarse.tokens;
  full.tokens -= done;
  full.residual += done * op.weights.gate->columns();
  full.routes.experts += done * op.routes.choices;
  full.routes.weights += done * op.routes.choices;
  if (full.tokens > 0) RunOnePrecision(full, Precision::kFull, linear);
}

void ExpertsRunner::RunOnePrecision(const ExpertsOp& op, Precision precision,
                                    const LinearRunner& linear) const {
  const std::array stacks = StacksOf(op.weights);
  ExpertLayer layer;
  std::ranges::transform(stacks, layer.stacks, PackedWeights::Of);
  if (const auto cached = first_experts_.find(op.weights.gate); cached != first_experts_.end()) {
    layer.cache = cache_;
    layer.first_expert = cached->second;
  }

  const int count = op.tokens * op.routes.choices;
  Visits visits = visits_;
  visits.pass_tokens = PassTokens(queue_, op.tokens, op.routes.choices, layer.experts());
  visits.most_passes = MostPasses(count, layer.experts(), visits.pass_tokens);
  LaunchGroupVisits(queue_, op, layer, visits);

  linear.RunPasses({.tokens = count,
                    .input = op.residual,
                    .input_rows = visits.tokens,
                    .norm = op.norm,
                    .weights = std::span(stacks).first(2),
                    .activation = op.activation,
                    .gated = true,
                    .output = hidden_},
                   precision, {visits.passes, visits.most_passes, visits.pass_tokens});
  linear.RunPasses({.tokens = count,
                    .input = hidden_,
                    .weights = std::span(stacks).last(1),
                    .output = outputs_,
                    .scale = op.scale},
                   precision,
                   {visits.passes + visits.most_passes, visits.most_passes, visits.pass_tokens});
  LaunchCombineVisits(queue_, op, visits, outputs_);
}

}  // namespace bitsift::gpu
