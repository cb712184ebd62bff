// Where things are in the paged cache, and the units of scores.
#pragma once

#include <cmath>
#include <numbers>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device/ptx.cuh"

namespace bitsift::gpu {

inline constexpr int kNoPage = -1;

__device__ inline const int32_t* PageTable(const Batch& batch, int sequence) {
  return batch.pages + batch.page_starts[sequence];
}

// A position's index in an array of [pages][kPageTokens].
__device__ inline int64_t PagedIndex(const int32_t* table, int position) {
  return int64_t{table[position / kPageTokens]} * kPageTokens + position % kPageTokens;
}

// The keys of a head in a page. Its values follow, kPageTokens * `cached_size` elements on.
template <typename Element>
__device__ Element* PageKeys(const AttentionOp& op, int cached_size, int page, int kv_head) {
  constexpr KvType kLike = sizeof(Element) == 4   ? KvType::kF32
                           : sizeof(Element) == 2 ? KvType::kF16
                                                  : KvType::kInt8;
  const int head_bytes = CachedHeadBytes(kLike, cached_size);
  return reinterpret_cast<Element*>(op.cache + kv_head * head_bytes +
                                    page * (op.shape.kv_heads * head_bytes + op.page_gap));
}

// In f32, keys and values are [slot][element]. Otherwise they are in the order of the tensor cores'
// second operand, so that a warp loads them with no shuffle or bank conflict.

// Of each unit of the keys, lane 4g + t has two octets. The first holds elements 8t to 8t + 3 of
// slot g and then of slot g + 8, and the second the next four. So the two products of an octet do
// not wait for each other.
__device__ inline int F16KeyIndex(unsigned slot, unsigned element) {
  const int octet = element / kHeadUnit * 2 + element / 4 % 2;
  const int lane = slot % 8 * 4 + element / 8 % 4;
  return (octet * kWarpSize + lane) * 8 + slot / 8 * 4 + element % 4;
}

// Values are summed over slots, so they are transposed. Of each 16 elements, lane 4g + t holds
// slots 2t, 2t + 1, 2t + 8 and 2t + 9 of element g, then the same of element g + 8.
__device__ inline int F16ValueIndex(unsigned slot, unsigned element) {
  const int lane = element % 8 * 4 + slot % 8 / 2;
  return (element / 16 * kWarpSize + lane) * 8 + element / 8 % 2 * 4 + slot / 8 * 2 + slot % 2;
}

// `head` counts through a token's queries, keys and values.
__device__ inline float* HeadOf(const AttentionOp& op, int token, int head) {
  return op.qkv + token * op.row_width() + head * op.shape.head_size;
}

// Scores are kept in units of log2, so that a weight takes one subtraction and one instruction.
inline constexpr float kLog2E = std::numbers::log2e_v<float>;

// exp2f would spend three more instructions on subnormal results.
__device__ inline float Exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// What scores are measured from. A query that has seen nothing yet must not compute infinity minus
// infinity.
__device__ inline float OriginOf(float peak) { return peak == -INFINITY ? 0 : peak; }

}  // namespace bitsift::gpu
