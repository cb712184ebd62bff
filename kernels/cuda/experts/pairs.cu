// The kernels around the experts' GEMMs: the copies into the cache, and a large batch's final sum.

#include <algorithm>

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/experts/sorting.cuh"

namespace bitsift::gpu {
namespace {

using sorting::kThreads;

// The grid is [shares of a slice][fills][stacks].
__global__ void FillSlots(const __grid_constant__ ExpertLayer layer) {
  AwaitEarlierKernels();
  const auto [expert, slot] = layer.cache.fills[blockIdx.y];
  if (expert == ExpertCache::kNone) return;
  const PackedMatrix& stack = layer.stacks[blockIdx.z];
  const uint4* from = stack.Moved(expert * stack.slice_bytes).codes;
  auto* to = reinterpret_cast<uint4*>(sorting::CachedSlice(layer, slot, blockIdx.z));
#pragma unroll 4
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < stack.slice_bytes / sizeof(uint4);
       i += gridDim.x * kThreads) {
    to[i] = __ldg(from + i);
  }
}

// The grid is [tokens][columns].
template <bool Accumulate>
__global__ void CombinePairs(Routes routes, const int32_t* places, const float* outputs, int width,
                             float* sums) {
  AwaitEarlierKernels();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= width) return;
  float& sum = sums[int64_t{blockIdx.x} * width + column];
  float total = Accumulate ? sum : 0;
#pragma unroll 4
  for (int i = blockIdx.x * routes.choices; i < (blockIdx.x + 1) * routes.choices; ++i) {
    total += routes.weights[i] * outputs[int64_t{places[i]} * width + column];
  }
  sum = total;
}

}  // namespace

void LaunchFillSlots(const Queue& queue, const Dispatch& dispatch) {
  const ExpertLayer& layer = dispatch.layer;
  // So many blocks keep about a megabyte in flight, which covers the latency of the bus.
  constexpr int64_t kMostShares = 24;
  const dim3 grid(
      std::min(kMostShares, CeilDiv(layer.stacks[0].slice_bytes, 4 * kThreads * sizeof(uint4))),
      std::min({dispatch.tokens * dispatch.routes.choices, layer.experts(), layer.cache.slots}),
      kExpertStacks);
  Launch(queue, {grid, dim3(kThreads)}, FillSlots, layer);
}

void LaunchCombinePairs(const Queue& queue, const ExpertsOp& op, const TokenExpertPairs& pairs,
                        const float* outputs) {
  const int width = op.weights.down->rows();
  const auto kernel = op.accumulate ? CombinePairs<true> : CombinePairs<false>;
  Launch(queue, {dim3(op.tokens, CeilDiv(width, kThreads)), dim3(kThreads)}, kernel, op.routes,
         pairs.places, outputs, width, op.output);
}

}  // namespace bitsift::gpu
