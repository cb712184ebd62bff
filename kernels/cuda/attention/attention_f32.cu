// Attention over an f32 cache. That is chosen for its precision, which the tensor cores lack.

#include <cmath>

#include "kernels/cuda/attention/latent_attention.h"
#include "kernels/cuda/attention/split_kv.cuh"

namespace bitsift::gpu {
namespace {

constexpr int kF32Warps = 4;
constexpr int kLaneQuads = kMaxHeadSize / 4 / kWarpSize;
static_assert(kMaxLatentSize <= kMaxHeadSize);

// Four floats of a query, whose row need not be aligned.
__device__ float4 LoadQueryQuad(const float* from) {
  if (reinterpret_cast<uintptr_t>(from) % sizeof(float4) == 0)
    return *reinterpret_cast<const float4*>(from);
  return {from[0], from[1], from[2], from[3]};
}

__device__ float Dot(const float* query, const float4* key, int quads) {
  float4 sums = {};
  for (int i = 0; i < quads; ++i) {
    const float4 x = LoadQueryQuad(query + 4 * i);
    const float4 y = key[i];
    sums = {sums.x + x.x * y.x, sums.y + x.y * y.y, sums.z + x.z * y.z, sums.w + x.w * y.w};
  }
  return (sums.x + sums.y) + (sums.z + sums.w);
}

__device__ float4 Plus(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }

// A warp takes one query of the item's tile, from position `first` on and 32 positions at a time:
// each lane scores a key, and then sums its own elements of all 32 values. A value is
// `value_offset` quads after its key. The tile's other queries find their page in the L1 cache.
template <typename KeyOf, typename ScoreOf>
__device__ void AttendInF32(const WorkList& list, const WorkItem& item, int first, KeyOf key_of,
                            ScoreOf score_of, int value_offset) {
  const int lane = threadIdx.x;
  const int quads = list.output.size / 4;
  const PageRange pages = item.Steps(list);
  const int end = min(pages.end * kPageTokens, item.QueryAt(threadIdx.y).position + 1);
  float peak = -INFINITY;
  float total = 0;
  float4 sums[kLaneQuads] = {};
  for (int start = max(pages.begin * kPageTokens, first); start < end; start += kWarpSize) {
    const int count = min(end - start, kWarpSize);
    const float4* key = key_of(start + min(lane, count - 1));
    const float score = lane < count ? score_of(key) : -INFINITY;

    const float new_peak = max(peak, WarpReduce(score, Max()));
    const float shrink = Exp2(peak - new_peak);
    const float weight = Exp2(score - new_peak);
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

  const auto [values, factor] = BeginResult(list, item, threadIdx.y, {peak, total}, lane == 0);
#pragma unroll
  for (int i = 0; i < kLaneQuads; ++i) {
    const int quad = i * kWarpSize + lane;
    if (quad < quads) reinterpret_cast<float4*>(values)[quad] = Times(sums[i], factor);
  }
}

__global__ void F32Attention(const __grid_constant__ AttentionOp op,
                             const __grid_constant__ WorkList list) {
  const WorkItem& item = FindWork(list);
  if (!item.exists() || threadIdx.y >= item.queries) return;
  const int size = op.shape.head_size;
  const Query query = item.QueryAt(threadIdx.y);
  const float* head = HeadOf(op, query.token, query.head);
  AttendInF32(
      list, item, op.FirstSeenFrom(query.position),
      [&](int position) {
        const float* keys =
            PageKeys<float>(op, size, item.table[position / kPageTokens], item.kv_head);
        return reinterpret_cast<const float4*>(keys + position % kPageTokens * size);
      },
      [&](const float4* key) {
        const float product = Dot(head, key, size / 4);
        if (op.score_cap == 0) return op.scale * kLog2E * product;
        return op.score_cap * kLog2E * tanhf(__fdividef(op.scale * product, op.score_cap));
      },
      kPageTokens * size / 4);
}

__global__ void F32LatentAttention(const __grid_constant__ LatentHeads work,
                                   const __grid_constant__ WorkList list) {
  const WorkItem& item = FindWork(list);
  if (!item.exists() || threadIdx.y >= item.queries) return;
  const LatentAttentionOp& op = work.op;
  const int quads = op.shape.latent_size / 4;
  const int rope_quads = op.shape.rope_size / 4;
  const Query query = item.QueryAt(threadIdx.y);
  AttendInF32(
      list, item, 0,
      [&](int position) {
        return reinterpret_cast<const float4*>(work.Page(item.table[position / kPageTokens])) +
               position % kPageTokens * (quads + rope_quads);
      },
      [&](const float4* key) {
        return op.scale * kLog2E *
               (Dot(work.AbsorbedQuery(query.token, query.head), key, quads) +
                Dot(work.RotaryQuery(query.token, query.head), key + quads, rope_quads));
      },
      0);
}

}  // namespace

// The kernel cannot take turns along a context, so a deterministic one is not split.
WorkRule F32Rule(const Queue& queue) {
  return {.tile_queries = kF32Warps,
          .filling_blocks = 2 * queue.multiprocessors,
          .most_pages = 32,
          .most_blocks = 8 * queue.multiprocessors,
          .fixed_parts = 1};
}

void LaunchF32Attention(const Queue& queue, const AttentionOp& op, const WorkList& list) {
  F32Attention<<<list.blocks(), dim3(kWarpSize, kF32Warps), 0, queue.stream>>>(op, list);
}

void LaunchF32LatentAttention(const Queue& queue, const LatentHeads& work, const WorkList& list) {
  F32LatentAttention<<<list.blocks(), dim3(kWarpSize, kF32Warps), 0, queue.stream>>>(work, list);
}

}  // namespace bitsift::gpu
