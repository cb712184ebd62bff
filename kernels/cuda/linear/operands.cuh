// The layout and the scale of Operands.
#pragma once

#include "kernels/cuda/device/reduce.cuh"
#include "kernels/cuda/linear/gemm.h"

namespace bitsift::gpu {

// Where the word that starts with a token's column lies. A lane multiplies neighbouring octets of
// weights, and a sum does not care about the order of its terms, so each layout puts the operands
// where its instruction expects those of the lane.
//
//   16 bits   [token][column]
//   8 bits    [token][tile][lane of four][unit][octet]
//   wgmma     [tile][token][16-byte piece][lane of four], swizzled as its descriptors say
__device__ inline int64_t OperandOffset(const Gemm& gemm, int64_t token, int column) {
  const int tile_bytes = TileOperandBytes(gemm.choice.type);
  const int element_bytes = tile_bytes / kTileColumns;
  const int64_t tile = column / kTileColumns;
  const int unit = column / kUnitColumns % kTileUnits;
  const int t = column / kOctet % 4;
  const int in_octet = column % kOctet * element_bytes;
  if (gemm.choice.kernel == GemmKernel::kHopper) {
    const int swizzle = token % kSwizzleTokens * element_bytes / 2;
    const int piece = (unit * 2 * element_bytes + in_octet / 4) ^ swizzle;
    return (tile * RoundUp(gemm.tokens, kSwizzleTokens) + token) * tile_bytes + piece * 16 + t * 4;
  }
  const int in_tile =
      element_bytes == 2 ? column % kTileColumns * 2 : t * 16 + unit * kOctet + in_octet;
  return (token * gemm.tiles() + tile) * tile_bytes + in_tile;
}

// For a token whose magnitudes are at most `bound`.
struct TokenScale {
  __device__ TokenScale(float bound, GemmType type) {
    if (type == GemmType::k16Bit) {
      // A biased exponent, such that the scale and its inverse are both normal numbers.
      const int exponent = max((__float_as_int(bound) >> 23) - 13, 1);
      scale = __int_as_float(exponent << 23);
      inverse = __int_as_float((254 - exponent) << 23);
    } else {
      scale = bound / (type == GemmType::kFp8 ? 448 : 127);
      inverse = scale > 1e-36f ? 1 / scale : 0;
    }
  }

  float scale;
  float inverse;
};

__device__ inline Pair NarrowPair(float first, float second, bool bf16) {
  if (!bf16) return AsPair(__floats2half2_rn(first, second));
  const __nv_bfloat162 both = __floats2bfloat162_rn(first, second);
  return reinterpret_cast<const Pair&>(both);
}

__device__ inline float4 Times(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float Peak(float4 a) {
  return max(max(fabsf(a.x), fabsf(a.y)), max(fabsf(a.z), fabsf(a.w)));
}

// The sum of `x` and the largest `y`, in a block of up to `MostWarps`, with one barrier. No `y` is
// negative, so they order as their bits do.
template <int MostWarps>
__device__ float2 SumAndPeak(float2* of_warps, float x, float y) {
  const auto peak = [](float own) {
    return __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own)));
  };
  const float2 of_warp = {WarpReduce(x, Sum()), peak(y)};
  if (threadIdx.x % kWarpSize == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  const unsigned warp = threadIdx.x % MostWarps;
  const float2 other = warp < blockDim.x / kWarpSize ? of_warps[warp] : float2{};
  return {WarpReduce<MostWarps>(other.x, Sum()), peak(other.y)};
}

__device__ inline const float* InputOf(const Inputs& inputs, int token) {
  return inputs.values +
         int64_t{inputs.rows != nullptr ? inputs.rows[token] : token} * inputs.columns;
}

}  // namespace bitsift::gpu
