// The functions that gates pass through. Each is within a few units in the last place.
#pragma once

namespace bitsift::gpu {

__device__ inline float Sigmoid(float x) { return 1 / __fadd_rn(1, expf(-x)); }

__device__ inline float Silu(float x) { return x / __fadd_rn(1, expf(-x)); }

__device__ inline float Softplus(float x) {
  return __fadd_rn(fmaxf(x, 0), log1pf(expf(-fabsf(x))));
}

}  // namespace bitsift::gpu
