// The end of a softmax: straight to the output, or through partial sums and their merge.
#pragma once

#include <cmath>

#include "kernels/cuda/attention/work_list.cuh"

namespace bitsift::gpu {

// Where a query's sums go, and what they are multiplied by on the way.
template <typename Element = float>
struct QueryResult {
  Element* values;
  float factor;
};

// `weights` are the peak and the total of the whole context. A sink far above the peak gives 0.
__device__ inline QueryResult<> FinishSoftmax(const SoftmaxOutput& output, const Query& query,
                                              float2 weights) {
  const auto [peak, total] = weights;
  const float sink = output.sinks != nullptr ? Exp2(output.sinks[query.head] * kLog2E - peak) : 0;
  const int64_t row = query.token * output.token_stride + query.head * output.head_stride;
  return {output.values + row * output.size, 1 / (total + sink)};
}

// For query `index` of an item's tile. Also records the part's weights, if `leader`.
__device__ inline QueryResult<> BeginResult(const WorkList& list, const WorkItem& item, int index,
                                            float2 weights, bool leader) {
  if (item.parts == 1) return FinishSoftmax(list.output, item.QueryAt(index), weights);
  const int64_t row = item.PartialRow(index, item.part);
  if (leader) list.partials.weights[row] = weights;
  return {list.partials.values + row * list.output.size, 1};
}

__device__ inline float4 Times(float4 a, float factor) {
  return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

// Four elements of a softmax that is not finished, as PartialSums has them.
struct PartialQuad {
  float2 weights = {-INFINITY, 0};
  float4 values = {};
};

// Merges load(0) to load(count - 1), with `AtOnce` loads in flight. An empty part gets the weight
// 2^-infinity = 0.
template <int AtOnce, typename Load>
__device__ PartialQuad MergeParts(int count, Load load) {
  PartialQuad merged;
#pragma unroll 1
  for (int first = 0; first < count; first += AtOnce) {
    PartialQuad parts[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (first + i < count) parts[i] = load(first + i);
    }
    float peak = merged.weights.x;
#pragma unroll
    for (const PartialQuad& part : parts) peak = max(peak, part.weights.x);
    const float shrink = Exp2(merged.weights.x - OriginOf(peak));
    merged = {{peak, merged.weights.y * shrink}, Times(merged.values, shrink)};
#pragma unroll
    for (const auto& [weights, values] : parts) {
      const float weight = Exp2(weights.x - OriginOf(peak));
      const float4 sum = merged.values;
      merged.weights.y += weight * weights.y;
      merged.values = {sum.x + weight * values.x, sum.y + weight * values.y,
                       sum.z + weight * values.z, sum.w + weight * values.w};
    }
  }
  return merged;
}

// `count` parts from `first`, `stride` apart.
struct PartRange {
  int first;
  int count;
  int stride;
};

// Merges some parts of a tile, for some of its quads, and calls finish(query, quad, merged) for
// each. Other blocks wrote the parts, perhaps in this launch, so the loads bypass the L1 cache.
template <int AtOnce, bool Narrow, typename Finish>
__device__ void MergeTile(const WorkList& list, const WorkItem& item, PartRange parts,
                          int first_quad, int quad_stride, Finish finish) {
  const unsigned quads = list.output.size / 4;
#pragma unroll 1
  for (unsigned i = first_quad; i < item.queries * quads; i += quad_stride) {
    const int64_t row = item.PartialRow(i / quads, parts.first);
    const float2* weights = list.partials.weights + row;
    using Quad = std::conditional_t<Narrow, uint2, float4>;
    const Quad* values =
        reinterpret_cast<const Quad*>(list.partials.values) + row * quads + i % quads;
    const auto load = [&](int part) -> PartialQuad {
      const float2 own = __ldcg(weights + part * parts.stride);
      const Quad quad = __ldcg(values + part * parts.stride * quads);
      if constexpr (Narrow) {
        const float2 low = Widen<__half>(quad.x);
        const float2 high = Widen<__half>(quad.y);
        // The values of an empty part need not have been written.
        return {own, own.y == 0 ? float4{} : Times({low.x, low.y, high.x, high.y}, own.y)};
      } else {
        return {own, quad};
      }
    };
    finish(i / quads, i % quads, MergeParts<AtOnce>(parts.count, load));
  }
}

// For query `index` of an item's tile, once all its parts are merged.
__device__ inline void FinishQuad(const WorkList& list, const WorkItem& item, int index, int quad,
                                  const PartialQuad& whole) {
  const auto [output, factor] = FinishSoftmax(list.output, item.QueryAt(index), whole.weights);
  reinterpret_cast<float4*>(output)[quad] = Times(whole.values, factor);
}

}  // namespace bitsift::gpu
