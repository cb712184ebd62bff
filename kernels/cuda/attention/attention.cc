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

// The parts of a deterministic context, and the most of a long one in a batch that fills the
// device.
constexpr int kFixedParts = 8;

constexpr ScratchArray<float> kPartValues{{"attention's partial sums"}};
constexpr ScratchArray<float2> kPartWeights{{"attention's partial softmaxes"}};
constexpr ScratchArray<unsigned> kPartArrivals{{"attention's counters", true}};

// The most parts that all the queries of an operation have together.
int64_t PartCapacity(const Queue& queue, const AttentionOp& op) {
  const int64_t queries = int64_t{op.batch.tokens} * op.shape.heads;
  if (queue.options.deterministic) return queries * kFixedParts;
  return std::min(queue.multiprocessors * kWarpsForAMultiprocessor * kWarpQueries,
                  queries * MostParts(op.batch.longest_context));
}

void LaunchAttention(const Queue& queue, const Scratch& scratch, const AttentionOp& op) {
  const bool f16 = op.shape.kv_type != KvType::kF32;
  const int64_t queries = int64_t{op.batch.tokens} * op.shape.heads;
  const int seen = op.batch.longest_context - op.FirstSeenFrom(op.batch.longest_context - 1);
  SplitKv parts{.values = scratch[kPartValues].data(),
                .weights = scratch[kPartWeights].data(),
                .arrivals = scratch[kPartArrivals].data()};
  const auto cut_into = [&](int64_t wanted) {
    parts.count = std::max<int64_t>(
        std::min({wanted, MostParts(seen), PartCapacity(queue, op) / queries}), 1);
  };
  if (queue.options.deterministic) {
    parts.interleaved = true;
    parts.count = f16 ? kFixedParts : 1;
  } else if (FitsDecodeAttention(op)) {
    parts.filling = CeilDiv(kDecodeBlocksForAMultiprocessor * queue.multiprocessors,
                            int64_t{op.batch.sequences} * op.shape.kv_heads);
    cut_into(std::max(parts.filling, kFixedParts));
    return LaunchDecodeAttention(queue, op, parts);
  } else {
    cut_into(queue.multiprocessors * kWarpsForAMultiprocessor /
             (f16 ? F16AttentionWarps(op) : queries));
  }

  LaunchKvWrite(queue, op);
  (f16 ? LaunchF16Attention : LaunchF32Attention)(queue, op, parts);
  if (parts.count > 1) LaunchMergeSplitKv(queue, op, parts);
}

}  // namespace

template <>
void Plan(const Device& device, const AttentionOp& op, ScratchSizes& sizes) {
  const int64_t parts = PartCapacity(device.queue, op);
  sizes.Need(kPartValues, parts * op.shape.head_size);
  sizes.Need(kPartWeights, parts);
  sizes.Need(kPartArrivals, int64_t{op.batch.sequences} * op.shape.kv_heads);
}

template <>
void Run(Device& device, const AttentionOp& op) {
  device.Enqueue(op.batch.tokens, "starting attention",
                 [&](const Queue& queue) { LaunchAttention(queue, device.scratch, op); });
}

}  // namespace bitsift::gpu
