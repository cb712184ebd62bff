#include "kernels/cuda/attention/attention.h"

#include <algorithm>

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

int64_t PartCapacity(const Queue& queue, const Limits& limits) {
  const int64_t queries = int64_t{limits.tokens} * limits.attention.heads;
  if (queue.options.deterministic) return queries * kFixedParts;
  return std::min(queue.multiprocessors * kWarpsForAMultiprocessor * kWarpQueries,
                  queries * MostParts(limits.context));
}

}  // namespace

AttentionRunner::AttentionRunner(const Queue& queue, const Limits& limits,
                                 ScratchAllocator& scratch)
    : queue_(queue), part_capacity_(PartCapacity(queue, limits)) {
  parts_.values = scratch.Allocate<float>(part_capacity_ * limits.attention.head_size);
  parts_.weights = scratch.Allocate<float2>(part_capacity_);
  parts_.arrivals =
      scratch.AllocateZeros(queue, int64_t{limits.sequences} * limits.attention.kv_heads);
}

void AttentionRunner::Run(const AttentionOp& op) const {
  const bool f16 = op.shape.kv_type != KvType::kF32;
  const int64_t queries = int64_t{op.batch.tokens} * op.shape.heads;
  const int seen = op.batch.longest_context - op.FirstSeenFrom(op.batch.longest_context - 1);
  ContextParts parts = parts_;
  const auto cut_into = [&](int64_t wanted) {
    parts.count =
        std::max<int64_t>(std::min({wanted, MostParts(seen), part_capacity_ / queries}), 1);
  };
  if (queue_.options.deterministic) {
    parts.interleaved = true;
    parts.count = f16 ? kFixedParts : 1;
  } else if (FitsDecodeAttention(op)) {
    parts.filling = CeilDiv(kDecodeBlocksForAMultiprocessor * queue_.multiprocessors,
                            int64_t{op.batch.sequences} * op.shape.kv_heads);
    cut_into(std::max(parts.filling, kFixedParts));
    return LaunchDecodeAttention(queue_, op, parts);
  } else {
    cut_into(queue_.multiprocessors * kWarpsForAMultiprocessor /
             (f16 ? F16AttentionWarps(op) : queries));
  }

  LaunchKvWrite(queue_, op);
  (f16 ? LaunchF16Attention : LaunchF32Attention)(queue_, op, parts);
  if (parts.count > 1) LaunchMergeParts(queue_, op, parts);
}

}  // namespace bitsift::gpu
