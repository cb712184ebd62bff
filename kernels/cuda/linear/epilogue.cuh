// Which rows a pair of strips holds and which tokens a pass, and the epilogue's arithmetic:
// factors, bias, activation, gate and residual.
#pragma once

#include "kernels/cuda/device/ptx.cuh"
#include "kernels/cuda/linear/gemm.h"
#include "kernels/cuda/linear/leaders.cuh"

namespace bitsift::gpu {

struct Strip {
  int matrix;
  int index;      // in the matrix
  int first_row;  // of the matrix, among the rows of all
  // False past the end of the GEMM. The other fields then name the last strip, which is safe to
  // read.
  bool present;
};

__device__ inline Strip StripOf(const Gemm& gemm, int pair, int side) {
  Strip strip{0, 2 * pair + side, 0, true};
  if (gemm.gated) {
    strip = {side, pair, side * gemm.matrices[0].rows, true};
  } else {
#pragma unroll
    for (int i = 0; i + 1 < kMaxFusedMatrices; ++i) {
      const PackedMatrix& matrix = gemm.matrices[i];
      if (i + 1 == gemm.matrix_count || strip.index < matrix.strips) break;
      strip = {i + 1, strip.index - matrix.strips, strip.first_row + matrix.rows, true};
    }
  }
  const int last = gemm.matrices[strip.matrix].strips - 1;
  return {strip.matrix, min(strip.index, last), strip.first_row, strip.index <= last};
}

// A GEMM without a list of passes has one for each block of tokens. A list may be read before
// the wait for earlier kernels, so its loads bypass the L1 cache, which may hold an older one.
__device__ inline int PassCount(const Gemm& gemm, int block_tokens) {
  if (gemm.passes.list == nullptr) return (gemm.tokens + block_tokens - 1) / block_tokens;
  return gemm.passes.used != nullptr ? __ldcg(gemm.passes.used) : gemm.passes.count;
}

__device__ inline Pass PassAt(const Gemm& gemm, int index, int block_tokens) {
  const int first = index * block_tokens;
  if (gemm.passes.list == nullptr) return {first, min(gemm.tokens - first, block_tokens)};
  const Pass& pass = gemm.passes.list[index];
  const int4 head = __ldcg(reinterpret_cast<const int4*>(&pass));
  const longlong2 offsets = __ldcg(reinterpret_cast<const longlong2*>(pass.offsets));
  return {head.x, head.y, head.z, {offsets.x, offsets.y}};
}

__device__ inline int64_t OffsetOf(const Gemm& gemm, const Pass& pass, int side) {
  return gemm.gated && side == 1 ? pass.offsets[1] : pass.offsets[0];
}

// What a row's sums are multiplied by, in the slice at this offset.
__device__ inline float FactorOf(const Gemm& gemm, const PackedMatrix& matrix, int row,
                                 int64_t offset) {
  // Like a list of passes, the slice of a cached expert may be read before the wait.
  const float factor = __ldcg(PackedMatrix::Offset(matrix.factors, offset) + row);
  return gemm.choice.type == GemmType::k16Bit ? factor : factor / matrix.gains[row];
}

// Unlike fminf, this keeps a NaN.
__device__ inline float AtMost(float x, float limit) { return x > limit ? limit : x; }

// Each branch takes all the values, so that their instructions overlap.
template <int Count>
__device__ void Activate(Activation activation, float (&values)[Count]) {
  const auto map = [&](auto function) {
#pragma unroll
    for (float& x : values) x = function(x);
  };
  if (activation == Activation::kNone) return;
  if (activation == Activation::kGelu)
    return map([](float x) { return 0.5f * x * (1 + erff(0.70710678f * x)); });
  if (activation == Activation::kReluSquared) return map([](float x) { return x < 0 ? 0 : x * x; });
  if (activation == Activation::kClampedSwiglu)
    map([](float x) { return AtMost(x, kSwigluLimit); });
  // The others are x times a logistic function: GELU's (1 + tanh(y)) / 2 is that of 2y.
  const bool is_gelu = activation != Activation::kSilu && activation != Activation::kClampedSwiglu;
  const float slope = is_gelu ? 1.5957691f : activation == Activation::kSilu ? 1 : kSwigluAlpha;
  map([&](float x) {
    return __fdividef(x, 1 + __expf(-slope * (is_gelu ? x + 0.044715f * x * x * x : x)));
  });
}

__device__ inline float Activate(Activation activation, float x) {
  float one[] = {x};
  Activate(activation, one);
  return one[0];
}

// What a gated unit multiplies its activated gate by.
__device__ inline float UpFactor(Activation activation, float up) {
  if (activation != Activation::kClampedSwiglu) return up;
  return 1 + copysignf(AtMost(fabsf(up), kSwigluLimit), up);
}

// The same row of both strips of a pair.
class RowPair {
 public:
  RowPair() = default;

  // If `is_affine_done`, the sums will already have their factors and biases.
  __device__ RowPair(const Gemm& gemm, int pair, int row_in_strip, const Pass& pass,
                     bool is_affine_done = false) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(gemm, pair, side);
      const PackedMatrix& matrix = gemm.matrices[strip.matrix];
      const int row = strip.index * kStripRows + row_in_strip;
      if (!strip.present || row >= matrix.rows) continue;
      rows_[side] = strip.first_row + row;
      if (is_affine_done) continue;
      factors_[side] = FactorOf(gemm, matrix, row, OffsetOf(gemm, pass, side));
      if (gemm.bias != nullptr) biases_[side] = gemm.bias[pass.first_bias + rows_[side]];
    }
  }

  // `scale` is the token's.
  __device__ float2 Affine(float2 sums, float scale, bool with_bias = true) const {
    return {fmaf(sums.x * factors_[0], scale, with_bias ? biases_[0] : 0),
            fmaf(sums.y * factors_[1], scale, with_bias ? biases_[1] : 0)};
  }

  __device__ void Finish(const Gemm& gemm, int token, float2 sums, float scale) const {
    float2 values = Affine(sums, scale);
    // One copy of the activations' code serves both sides.
#pragma unroll 1
    for (int side = 0; side < (gemm.gated ? 1 : 2); ++side) {
      const int row = side == 0 ? rows_[0] : rows_[1];
      float value = Activate(gemm.activation, side == 0 ? values.x : values.y);
      if (row == kPadding) continue;
      const int64_t index = token * gemm.output_stride + row;
      if (gemm.gated || gemm.ups != nullptr)
        value *= UpFactor(gemm.activation, gemm.gated ? values.y : gemm.ups[index]);
      Store(gemm, index, value);
    }
  }

  // For a GEMM with leaders. The lanes of all the pair's rows call it together.
  __device__ void NominateRows(const Gemm& gemm, int token, float2 sums, float scale) const {
    const float2 values = Affine(sums, scale);
    const auto logit = [&](int side, float value) {
      return rows_[side] != kPadding ? value * gemm.scale : -INFINITY;
    };
    const float best = fmaxf(logit(0, values.x), logit(1, values.y));
    Nominate(gemm.leaders + token * kLeaderBuckets,
             KeyOf(best, logit(1, values.y) == best ? rows_[1] : rows_[0]));
  }

 private:
  static constexpr int kPadding = -1;

  // An output has one writer, so adding in memory gives the same bits on every run.
  __device__ static void Store(const Gemm& gemm, int64_t index, float value) {
    if (gemm.accumulate) return AddInMemory(gemm.output + index, value * gemm.scale);
    gemm.output[index] = value * gemm.scale;
  }

  int rows_[2] = {kPadding, kPadding};
  float factors_[2] = {1, 1};
  float biases_[2] = {};
};

}  // namespace bitsift::gpu
