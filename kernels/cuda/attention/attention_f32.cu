// Attention over an f32 cache. That is chosen for its precision, which the tensor cores lack.

#include <cmath>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/attention/latent_attention.h"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kF32Warps = 4;
constexpr int kLaneQuads = kMaxHeadSize / 4 / kWarpSize;
static_assert(kMaxLatentSize <= kMaxHeadSize);

__device__ float Dot(const float* query, const float4* key, int quads) {
  float4 sums = {};
  for (int i = 0; i < quads; ++i) {
    const float4 x = LoadQueryQuad(query + 4 * i);
    const float4 y = key[i];
    sums = {sums.x + x.x * y.x, sums.y + x.y * y.y, sums.z + x.z * y.z, sums.w + x.w * y.w};
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

__device__ float4 Times(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

__device__ float4 Plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A warp takes part blockIdx.z of one query's context, 32 positions at a time: each lane scores a
// key, and then sums its own elements of all 32 values. A value is `value_offset` quads after its
// key. Neighbouring heads find their page in the L1 cache.
template <typename KeyOf, typename ScoreOf>
__device__ void AttendInF32(const SoftmaxOutput& output, const SplitKv& parts, int64_t query,
                            int first, int last, KeyOf key_of, ScoreOf score_of, int value_offset) {
  const int lane = threadIdx.x;
  const int quads = output.size / 4;
  const Span span(first, last, blockIdx.z, parts.count);
  float peak = -INFINITY;
  float total = 0;
  float4 sums[kLaneQuads] = {};
  for (int start = span.begin; start < span.end; start += kWarpSize) {
    const int count = min(span.end - start, kWarpSize);
    const float4* key = key_of(start + min(lane, count - 1));
    const float score = lane < count ? score_of(key) : -INFINITY;

    const float new_peak = max(peak, WarpReduce(score, Max()));
    const float shrink = expf(peak - new_peak);
    const float weight = expf(score - new_peak);
    peak = new_peak;
    total = total * shrink + WarpReduce(weight, Sum());
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      if (i * kWarpSize >= quads) break;
      const int quad = min(i * kWarpSize + lane, quads - 1);
      float4 added = {};
      for (int from = 0; from < count; ++from) {
        const auto* its_key = reinterpret_cast<const float4*>(
            __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(key), from));
        const float4 value = __ldg(its_key + value_offset + quad);
        added = Plus(added, Times(value, __shfl_sync(kAllLanes, weight, from)));
      }
      sums[i] = Plus(Times(sums[i], shrink), added);
    }
  }

  const auto [values, factor] =
      BeginResult(output, parts, query, blockIdx.z, {peak, total}, lane == 0);
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const int quad = i * kWarpSize + lane;
    if (quad < quads) reinterpret_cast<float4*>(values)[quad] = Times(sums[i], factor);
  }
}

__global__ void F32Attention(const __grid_constant__ AttentionOp op, SplitKv parts) {
  const AttentionShape& shape = op.shape;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kF32Warps + threadIdx.y;
  if (head >= shape.heads) return;
  const int kv_head = head / (shape.heads / shape.kv_heads);
  const int quads = shape.head_size / 4;
  const float* query = HeadOf(op, token, head);
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[token]);
  const int last = op.batch.positions[token];
  AttendInF32(
      OutputOf(op), parts, int64_t{token} * shape.heads + head, op.FirstSeenFrom(last), last,
      [&](int position) {
        const float* page =
            PageKeys<float>(op, shape.head_size, table[position / kPageTokens], kv_head);
        return reinterpret_cast<const float4*>(page) + position % kPageTokens * quads;
      },
      [&](const float4* key) { return CappedScore(op, op.scale * Dot(query, key, quads)); },
      kPageTokens * quads);
}

__global__ void F32LatentAttention(const __grid_constant__ LatentHeads work, SplitKv parts) {
  const LatentAttentionOp& op = work.op;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kF32Warps + threadIdx.y;
  if (head >= work.heads) return;
  const int quads = op.shape.latent_size / 4;
  const int rope_quads = op.shape.rope_size / 4;
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[token]);
  AttendInF32(
      work.sums(), parts, work.Pair(token, head), 0, op.batch.positions[token],
      [&](int position) {
        return reinterpret_cast<const float4*>(work.Page(table[position / kPageTokens])) +
               position % kPageTokens * (quads + rope_quads);
      },
      [&](const float4* key) {
        return op.scale * (Dot(work.AbsorbedQuery(token, head), key, quads) +
                           Dot(work.RotaryQuery(token, head), key + quads, rope_quads));
      },
      0);
}

}  // namespace

void LaunchF32Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  const dim3 grid(op.batch.tokens, CeilDiv(op.shape.heads, kF32Warps), parts.count);
  F32Attention<<<grid, dim3(kWarpSize, kF32Warps), 0, queue.stream>>>(op, parts);
}

void LaunchF32LatentAttention(const Queue& queue, const LatentHeads& work, const SplitKv& parts) {
  const dim3 grid(work.op.batch.tokens, CeilDiv(work.heads, kF32Warps), parts.count);
  F32LatentAttention<<<grid, dim3(kWarpSize, kF32Warps), 0, queue.stream>>>(work, parts);
}

}  // namespace bitsift::gpu
