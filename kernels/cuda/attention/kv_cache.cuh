// Where things are in the paged cache.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/device/ptx.cuh"

namespace bitsift::gpu {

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
  return reinterpret_cast<Element*>(op.cache + (int64_t{page} * op.shape.kv_heads + kv_head) *
                                                   CachedHeadBytes(kLike, cached_size));
}

// In f32, keys and values are [slot][element]. Otherwise they are in the order of the tensor cores'
// second operand, so that a warp loads them straight into its registers.

// Keys are [unit][slot][element of the unit], as MmaOctets takes them.
__device__ inline int F16KeyIndex(int slot, int element) {
  return (element / kHeadUnit * kPageTokens + slot) * kHeadUnit + element % kHeadUnit;
}

// Values are summed over slots, so they are transposed. Of each 16 elements, lane 4g + t holds
// slots 2t, 2t + 1, 2t + 8 and 2t + 9 of element g, then the same of element g + 8.
__device__ inline int F16ValueIndex(int slot, int element) {
  const int lane = element % 8 * 4 + slot % 8 / 2;
  return (element / 16 * kWarpSize + lane) * 8 + element / 8 % 2 * 4 + slot / 8 * 2 + slot % 2;
}

// A part's share of the steps from `first` to `last` along a context. It may be empty.
struct Span {
  __device__ Span(int first, int last, int part, int parts) {
    const int share = (last - first + parts) / parts;
    begin = first + part * share;
    end = min(begin + share, last + 1);
  }

  int begin;
  int end;
};

__device__ inline float CappedScore(const AttentionOp& op, float score) {
  return op.score_cap > 0 ? op.score_cap * tanhf(__fdividef(score, op.score_cap)) : score;
}

// Where a warp puts its sums for a query, and what it multiplies them by.
struct QueryResult {
  float* values;
  float factor;
};

// Also records the part's weights, if `leader`. `query` counts heads, then tokens.
__device__ inline QueryResult BeginResult(const AttentionOp& op, const SplitKv& parts,
                                          int64_t query, int part, float2 peak_and_total,
                                          bool leader) {
  if (parts.count == 1) return {op.output + query * op.shape.head_size, 1 / peak_and_total.y};
  const int64_t index = query * parts.count + part;
  if (leader) parts.weights[index] = peak_and_total;
  return {parts.values + index * op.shape.head_size, 1};
}

}  // namespace bitsift::gpu
