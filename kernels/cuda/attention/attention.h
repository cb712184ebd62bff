// The attention operation, and the kernels that it is made of.
#pragma once

#include <algorithm>

#include "kernels/cuda/attention/work_list.h"

namespace bitsift::gpu {

// The tensor cores multiply this many elements of a head at a time.
inline constexpr int kHeadUnit = 32;
// The height of a tensor-core operand, in queries.
inline constexpr int kWarpQueries = 16;

// The size of a head in the cache. For the tensor cores it is padded with zeros to a size that has
// a kernel.
constexpr int CachedHeadSize(const AttentionShape& shape) {
  if (shape.kv_type == KvType::kF32) return shape.head_size;
  if (shape.head_size > 8 * kHeadUnit) return 16 * kHeadUnit;
  return shape.head_size > 4 * kHeadUnit ? 8 * kHeadUnit
                                         : static_cast<int>(RoundUp(shape.head_size, kHeadUnit));
}

constexpr bool HasScales(KvType type) { return type == KvType::kInt8 || type == KvType::kFp8; }

// A page holds, for each KV head, the keys of its tokens and then their values. With 8-bit
// elements, the float scales of the keys and of the values follow.
constexpr int CachedHeadBytes(KvType type, int cached_size) {
  const int token_bytes =
      HasScales(type) ? cached_size + 4 : cached_size * (type == KvType::kF32 ? 4 : 2);
  return 2 * kPageTokens * token_bytes;
}

constexpr int64_t CachedPageBytes(const AttentionShape& shape) {
  return int64_t{shape.kv_heads} * CachedHeadBytes(shape.kv_type, CachedHeadSize(shape));
}

// Whether the decode kernel is the whole operation. Otherwise KvWrite comes first.
bool FusesKvWrite(const Queue& queue, const AttentionOp& op);

// Norms and rotates queries in place, and keys on their way to the cache with the values.
void LaunchKvWrite(const Queue& queue, const AttentionOp& op);

// Each kernel has a rule for its work list, which its launch must be given.

// For short runs. It merges its own parts.
WorkRule DecodeRule(const Queue& queue, const AttentionOp& op);
void LaunchDecodeAttention(const Queue& queue, const AttentionOp& op, const WorkList& list);

WorkRule PrefillRule(const Queue& queue, const AttentionShape& shape);
void LaunchPrefillAttention(const Queue& queue, const AttentionOp& op, const WorkList& list);

// For an f32 cache, of attention or of latent attention.
WorkRule F32Rule(const Queue& queue);
void LaunchF32Attention(const Queue& queue, const AttentionOp& op, const WorkList& list);

}  // namespace bitsift::gpu
