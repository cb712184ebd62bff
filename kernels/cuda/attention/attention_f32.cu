// Attention over an f32 cache. That is chosen for its precision, which the tensor cores lack.

#include <cmath>

#include "kernels/cuda/attention/kv_cache.cuh"
#include "kernels/cuda/device/reduce.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kF32Warps = 4;
constexpr int kLaneQuads = kMaxHeadSize / 4 / kWarpSize;

__device__ float Dot(const float4* a, const float4* b, int quads) {
  float4 sums = {};
  for (int i = 0; i < quads; ++i) {
    const float4 x = a[i];
    const float4 y = b[i];
    sums = {sums.x + x.x * y.x, sums.y + x.y * y.y, sums.z + x.z * y.z, sums.w + x.w * y.w};
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

__device__ float4 Times(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

__device__ float4 Plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A warp takes a part of one query's context, 32 positions at a time: each lane scores a key, and
// then sums its own elements of all 32 values. Neighbouring heads find their page in the L1 cache.
__global__ void F32Attention(const __grid_constant__ AttentionOp op, SplitKv parts) {
  const AttentionShape& shape = op.shape;
  const int lane = threadIdx.x;
  const int token = blockIdx.x;
  const int head = blockIdx.y * kF32Warps + threadIdx.y;
  if (head >= shape.heads) return;
  const int kv_head = head / (shape.heads / shape.kv_heads);
  const int quads = shape.head_size / 4;
  const float4* query = reinterpret_cast<const float4*>(op.qkv) +
                        (int64_t{token} * (shape.heads + 2 * shape.kv_heads) + head) * quads;
  const int32_t* table = PageTable(op.batch, op.batch.token_sequences[token]);
  const int last = op.batch.positions[token];
  const Span span(op.FirstSeenFrom(last), last, blockIdx.z, parts.count);

  float peak = -INFINITY;
  float total = 0;
  float4 sums[kLaneQuads] = {};
  for (int start = span.begin; start < span.end; start += kWarpSize) {
    const int count = min(span.end - start, kWarpSize);
    const int position = start + min(lane, count - 1);
    const float* page =
        PageKeys<float>(op, shape.head_size, table[position / kPageTokens], kv_head);
    const float4* key = reinterpret_cast<const float4*>(page) + position % kPageTokens * quads;
    const float score =
        lane < count ? CappedScore(op, op.scale * Dot(query, key, quads)) : -INFINITY;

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
        const float4 value = __ldg(its_key + kPageTokens * quads + quad);
        added = Plus(added, Times(value, __shfl_sync(kAllLanes, weight, from)));
      }
      sums[i] = Plus(Times(sums[i], shrink), added);
    }
  }

  const auto [values, factor] = BeginResult(op, parts, int64_t{token} * shape.heads + head,
                                            blockIdx.z, {peak, total}, lane == 0);
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const int quad = i * kWarpSize + lane;
    if (quad < quads) reinterpret_cast<float4*>(values)[quad] = Times(sums[i], factor);
  }
}

}  // namespace

void LaunchF32Attention(const Queue& queue, const AttentionOp& op, const SplitKv& parts) {
  const dim3 grid(op.batch.tokens, CeilDiv(op.shape.heads, kF32Warps), parts.count);
  F32Attention<<<grid, dim3(kWarpSize, kF32Warps), 0, queue.stream>>>(op, parts);
}

}  // namespace bitsift::gpu
