// The repetition, presence and frequency penalties. A block counts the uses of a window of ids in
// shared memory, by reading the sequence's whole history, so blocks need not meet for it.
#pragma once

#include <cfloat>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/logits/selection.cuh"

namespace bitsift::gpu::sampling {

inline constexpr int kWindowSlices = BlockCounters::kCount / kSliceLogits;
// A token's counter has its uses in the reply, and this bit if the prompt has the token.
inline constexpr uint32_t kInPrompt = 0x80000000;

__device__ inline bool HasPenalty(const SamplingSettings& settings) {
  return settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
         settings.frequency_penalty != 0;
}

// Counts the ids from `first_id` on in the history of a row. The whole block calls it.
__device__ inline void CountUses(const SampleOp& op, int row, int first_id, BlockCounters& uses) {
  constexpr int kBatch = 4;  // quads of tokens whose loads overlap
  static_assert(kPageTokens % 4 == 0);
  const int token = op.row_tokens[row];
  const int prompt_tokens = op.requests[row].prompt_tokens;
  const int last = op.batch.positions[token];
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[token]);
  const auto count = [&](int32_t id, int position) {
    const unsigned index = static_cast<unsigned>(id) - first_id;
    if (index >= BlockCounters::kCount || position > last) return;
    if (position < prompt_tokens) {
      atomicOr(&uses.words[index], kInPrompt);
    } else {
      atomicAdd(&uses.words[index], 1);
    }
  };
  uses.Clear();
#pragma unroll 1
  for (int first = 4 * threadIdx.x; first <= last; first += 4 * kBatch * kThreads) {
    int4 quads[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int position = min(first + 4 * i * kThreads, last) & ~3;
      __builtin_assume(position >= 0);
      quads[i] = *reinterpret_cast<const int4*>(op.history + PagedIndex(table, position));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int position = first + 4 * i * kThreads;
      count(quads[i].x, position);
      count(quads[i].y, position + 1);
      count(quads[i].z, position + 2);
      count(quads[i].w, position + 3);
    }
  }
  __syncthreads();
}

// `uses` is as CountUses left it for `first_id`. A finite logit stays finite.
__device__ inline void Penalize(const SamplingSettings& settings, const BlockCounters& uses,
                                int first_id, Slice& slice) {
  const auto* quads = reinterpret_cast<const uint4*>(&uses.words[slice.first_id - first_id]);
  const uint4 low = quads[0];
  const uint4 high = quads[Slice::kHalf / 4];
  const uint32_t counters[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < kLaneLogits; ++i) {
    float logit = slice.logits[i];
    if (counters[i] == 0 || !isfinite(logit)) continue;
    logit = logit > 0 ? logit / settings.repetition_penalty
                      : __fmul_rn(logit, settings.repetition_penalty);
    if (const uint32_t in_reply = counters[i] & ~kInPrompt; in_reply > 0)
      logit -= settings.presence_penalty + __fmul_rn(settings.frequency_penalty, in_reply);
    slice.logits[i] = min(max(logit, -FLT_MAX), FLT_MAX);
  }
}

}  // namespace bitsift::gpu::sampling
