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
  const int head_bytes = CachedHeadBytes(kLike, cached_size);
  return reinterpret_cast<Element*>(op.cache + kv_head * head_bytes +
                                    page * (op.shape.kv_heads * head_bytes + op.page_gap));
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

// `head` counts through a token's queries, keys and values.
__device__ inline float* HeadOf(const AttentionOp& op, int token, int head) {
  return op.qkv + token * op.row_width() + head * op.shape.head_size;
}

// Four floats of a query, whose row need not be aligned.
__device__ inline float4 LoadQueryQuad(const float* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(float4) == 0)
    return *reinterpret_cast<const float4*>(from);
  return {from[0], from[1], from[2], from[3]};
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

// The end of a softmax: what a query's sums are multiplied by. A sink far above the peak gives 0.
__device__ inline float FinishSoftmax(const SoftmaxOutput& output, int64_t query,
                                      float2 peak_and_total) {
  const auto [peak, total] = peak_and_total;
  if (output.sinks == nullptr) return 1 / total;
  return 1 / (total + expf(output.sinks[static_cast<unsigned>(query) % output.heads] - peak));
}

// Where a warp puts its sums for a query, and what it multiplies them by.
template <typename Element = float>
struct QueryResult {
  Element* values;
  float factor;
};

// Also records the part's weights, if `leader`.
__device__ inline QueryResult<> BeginResult(const SoftmaxOutput& output, const SplitKv& parts,
                                            int64_t query, int part, float2 peak_and_total,
                                            bool leader) {
  if (parts.count == 1)
    return {output.values + query * output.size, FinishSoftmax(output, query, peak_and_total)};
  const int64_t index = query * parts.count + part;
  if (leader) parts.weights[index] = peak_and_total;
  return {parts.values + index * output.size, 1};
}

}  // namespace bitsift::gpu
