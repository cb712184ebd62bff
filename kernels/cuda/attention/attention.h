// The attention operation, and the kernels that it is made of.
#pragma once

#include <algorithm>

#include "kernels/cuda/runtime/gpu.h"
#include "kernels/scratch.h"

namespace bitsift::gpu {

// The f16 kernel multiplies this many elements of a head at a time.
inline constexpr int kHeadUnit = 32;
// Each warp of the f16 kernel takes this many queries, the height of a tensor-core operand.
inline constexpr int kWarpQueries = 16;

// The size of a head in the cache. For the tensor cores it is padded with zeros to a size that has
// a kernel.
constexpr int CachedHeadSize(const AttentionShape& shape) {
  if (shape.kv_type == KvType::kF32) return shape.head_size;
  if (shape.head_size > 8 * kHeadUnit) return 16 * kHeadUnit;
  return shape.head_size > 4 * kHeadUnit ? 8 * kHeadUnit
                                         : static_cast<int>(RoundUp(shape.head_size, kHeadUnit));
}

// A warp has registers for this many units, so a team of warps takes a slice each of a wider head.
inline constexpr int kMostSliceUnits = 4;
constexpr int HeadSlices(const AttentionShape& shape) {
  return std::max(1, CachedHeadSize(shape) / (kMostSliceUnits * kHeadUnit));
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

// Split-KV (flash-decoding). Where there are too few queries to fill the device, each query's
// context is cut into parts that different warps take. A part leaves its softmax unfinished, for
// the merge.
struct SplitKv {
  int count = 1;  // with 1, the kernel writes the output itself
  // Whether part i has every count-th page from page i, and not a run of pages. That gives batch
  // invariance, as it does not depend on where a batch's queries end.
  bool interleaved = false;
  // For decoding: how many parts fill the device. Only a long context is cut into more.
  int filling = 1;
  // [tokens * heads][count][head_size]: the sum of the values, each times e^(score - peak).
  float* values = nullptr;
  // If set, `values` holds f16 instead, divided by the part's total. That halves their bytes.
  bool narrow = false;
  // [tokens * heads][count]: the peak score, which is -infinity for an empty part, and the sum of
  // e^(score - peak).
  float2* weights = nullptr;
  unsigned* arrivals = nullptr;  // [sequences][KV heads], zero between launches
};

// The parts of a deterministic context, and the most of a long one in a batch that fills the
// device.
inline constexpr int kFixedParts = 8;

// The scratch memory for the parts of some queries, whose values have `size` elements.
void PlanSplitKv(const Queue& queue, int64_t queries, int context, int size, ScratchSizes& sizes);

// As near to `wanted` parts as that memory allows and `seen` positions deserve, or the fixed parts
// of a deterministic queue.
SplitKv SplitContexts(const Queue& queue, const Scratch& scratch, int64_t queries, int seen,
                      int64_t wanted);

// Where finished softmaxes go.
struct SoftmaxOutput {
  float* values = nullptr;  // [queries][size]
  int size = 0;
  const float* sinks = nullptr;  // [heads], optional; queries count heads, then tokens
  int heads = 1;
};

constexpr SoftmaxOutput OutputOf(const AttentionOp& op) {
  return {op.output, op.shape.head_size, op.sinks, op.shape.heads};
}

// The decode kernel is the whole operation, KV write and merge included, where it fits.
bool FitsDecodeAttention(const AttentionOp& op);
void LaunchDecodeAttention(const Queue& queue, const AttentionOp& op, const SplitKv& parts);

// Norms and rotates queries in place, and keys on their way to the cache with the values.
void LaunchKvWrite(const Queue& queue, const AttentionOp& op);

// The warps that each part of the contexts takes.
int64_t F16AttentionWarps(const AttentionOp& op);

void LaunchF16Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts);
void LaunchF32Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts);
void LaunchMergeSplitKv(const Queue& queue, int64_t queries, const SplitKv& parts,
                        const SoftmaxOutput& output);

}  // namespace bitsift::gpu
