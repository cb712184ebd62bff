// Reductions whose result every thread gets, in an order that is the same on every run.
#pragma once

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::gpu {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// An integer that orders as the logit does. Adding zero makes -0 equal to 0.
__device__ inline uint32_t RankOf(float logit) {
  const uint32_t bits = __float_as_uint(logit + 0.0f);
  return bits ^ (static_cast<int32_t>(bits) >> 31 | 0x80000000);
}

// Over each run of `Lanes` neighbouring lanes. The whole warp must call it.
template <int Lanes = kWarpSize, typename T, typename Combine>
__device__ T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Over a block of whole warps, all of which must call it. Zero must be neutral to `combine`.
template <typename T, typename Combine>
__device__ T BlockReduce(T value, Combine combine) {
  __shared__ T of_warps[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = WarpReduce(value, combine);
  if (lane == 0) of_warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = lane < blockDim.x / kWarpSize ? of_warps[lane] : T{0};
  __syncthreads();
  return WarpReduce(value, combine);
}

}  // namespace bitsift::gpu
