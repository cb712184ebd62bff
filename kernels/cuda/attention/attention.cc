#include "kernels/cuda/attention/attention.h"

#include <algorithm>

#include "kernels/cuda/runtime/device.h"

namespace bitsift::gpu {
namespace {

// A warp has a page of a head in flight, so this many keep a multiprocessor's loads busy.
constexpr int64_t kWarpsForAMultiprocessor = 8;
constexpr int64_t kDecodeBlocksForAMultiprocessor = 2;
// A shorter part would write nearly as much as it reads.
constexpr int64_t kLeastPartTokens = int64_t{4} * kPageTokens;

int64_t MostParts(int context) { return CeilDiv(context, kLeastPartTokens); }

constexpr ScratchArray<float> kPartValues{{"attention's partial sums"}};
constexpr ScratchArray<float2> kPartWeights{{"attention's partial softmaxes"}};
constexpr ScratchArray<unsigned> kPartArrivals{{"attention's counters", true}};

// The most parts that all the queries of an operation have together.
int64_t PartCapacity(const Queue& queue, int64_t queries, int context) {
  if (queue.options.deterministic) return queries * kFixedParts;
  return std::min(queue.multiprocessors * kWarpsForAMultiprocessor * kWarpQueries,
                  queries * MostParts(context));
}

void LaunchAttention(const Queue& queue, const Scratch& scratch, const AttentionOp& op) {
  const bool f16 = op.shape.kv_type != KvType::kF32;
  const int64_t queries = int64_t{op.batch.tokens} * op.shape.heads;
  const int seen = op.batch.longest_context - op.FirstSeenFrom(op.batch.longest_context - 1);
  if (!queue.options.deterministic && FitsDecodeAttention(op)) {
    const int filling = CeilDiv(kDecodeBlocksForAMultiprocessor * queue.multiprocessors,
                                int64_t{op.batch.sequences} * op.shape.kv_heads);
    SplitKv parts = SplitContexts(queue, scratch, queries, seen, std::max(filling, kFixedParts));
    parts.filling = filling;
    parts.arrivals = scratch[kPartArrivals].data();
    return LaunchDecodeAttention(queue, op, parts);
  }

  SplitKv parts = SplitContexts(
      queue, scratch, queries, seen,
      queue.multiprocessors * kWarpsForAMultiprocessor / (f16 ? F16AttentionWarps(op) : queries));
  // The f32 kernel cannot interleave its parts.
  if (parts.interleaved && !f16) parts.count = 1;
  LaunchKvWrite(queue, op);
  (f16 ? LaunchF16Attention : LaunchF32Attention)(queue, op, parts);
  if (parts.count > 1) LaunchMergeSplitKv(queue, queries, parts, OutputOf(op));
}

}  // namespace

void PlanSplitKv(const Queue& queue, int64_t queries, int context, int size, ScratchSizes& sizes) {
  const int64_t parts = PartCapacity(queue, queries, context);
  sizes.Need(kPartValues, parts * size);
  sizes.Need(kPartWeights, parts);
}

SplitKv SplitContexts(const Queue& queue, const Scratch& scratch, int64_t queries, int seen,
                      int64_t wanted) {
  const bool fixed = queue.options.deterministic;
  const int64_t count =
      std::min({wanted, MostParts(seen), PartCapacity(queue, queries, seen) / queries});
  return {.count = fixed ? kFixedParts : std::max(static_cast<int>(count), 1),
          .interleaved = fixed,
          .values = scratch[kPartValues].data(),
          .weights = scratch[kPartWeights].data()};
}

template <>
void Plan(const Device& device, const AttentionOp& op, ScratchSizes& sizes) {
  PlanSplitKv(device.queue, int64_t{op.batch.tokens} * op.shape.heads, op.batch.longest_context,
              op.shape.head_size, sizes);
  sizes.Need(kPartArrivals, int64_t{op.batch.sequences} * op.shape.kv_heads);
}

template <>
void Run(Device& device, const AttentionOp& op) {
  device.Enqueue(op.batch.tokens, "starting attention",
                 [&](const Queue& queue) { LaunchAttention(queue, device.scratch, op); });
}

}  // namespace bitsift::gpu
