#include "kernels/cuda/attention.h"

#include <algorithm>

namespace bitsift::gpu {
namespace {

// A warp has a page of a head in flight, so this many keep a multiprocessor's loads busy.
constexpr int64_t kWarpsForAMultiprocessor = 8;
// A shorter part would write nearly as much as it reads.
constexpr int64_t kLeastPartTokens = int64_t{4} * kPageTokens;

int64_t MostParts(int context) { return CeilDiv(context, kLeastPartTokens); }

}  // namespace

AttentionRunner::AttentionRunner(const Queue& queue, const Limits& limits,
                                 ScratchAllocator& scratch)
    : queue_(queue),
      part_capacity_(
          std::min(queue.multiprocessors * kWarpsForAMultiprocessor * kWarpQueries,
                   int64_t{limits.tokens} * limits.attention.heads * MostParts(limits.context))) {
  parts_.values = scratch.Allocate<float>(part_capacity_ * limits.attention.head_size);
  parts_.weights = scratch.Allocate<float2>(part_capacity_);
}

void AttentionRunner::Run(const AttentionOp& op) const {
  const bool f16 = op.shape.kv_type != KvType::kF32;
  const int64_t queries = int64_t{op.batch.tokens} * op.shape.heads;
  const int64_t to_fill_device =
      queue_.multiprocessors * kWarpsForAMultiprocessor / (f16 ? F16AttentionWarps(op) : queries);
  const int seen = op.batch.longest_context - op.FirstSeenFrom(op.batch.longest_context - 1);
  ContextParts parts = parts_;
  parts.count =
      std::max<int64_t>(std::min({to_fill_device, MostParts(seen), part_capacity_ / queries}), 1);

  LaunchKvWrite(queue_, op);
  (f16 ? LaunchF16Attention : LaunchF32Attention)(queue_, op, parts);
  if (parts.count > 1) LaunchMergeParts(queue_, op, parts);
}

}  // namespace bitsift::gpu
