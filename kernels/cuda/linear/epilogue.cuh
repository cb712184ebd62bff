// Which rows a pair of strips holds, and the epilogue's arithmetic: factors, bias, activation, gate
// and residual.
#pragma once

#include "kernels/cuda/linear/gemm.h"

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

__device__ inline int64_t OffsetOf(const Gemm& gemm, const Pass& pass, int side) {
  return gemm.gated && side == 1 ? pass.offsets[1] : pass.offsets[0];
}

// Unlike fminf, this keeps a NaN.
__device__ inline float AtMost(float x, float limit) { return x > limit ? limit : x; }

__device__ inline float Activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  float gate = x;
  if (activation != Activation::kSilu) {
    if (activation == Activation::kGelu) return 0.5f * x * (1 + erff(0.70710678f * x));
    if (activation == Activation::kReluSquared) return x < 0 ? 0 : x * x;
    if (activation == Activation::kClampedSwiglu) {
      x = AtMost(x, kSwigluLimit);
      gate = kSwigluAlpha * x;
    } else {
      // GELU's (1 + tanh(y)) / 2 is the logistic function of 2y.
      gate = 1.5957691f * (x + 0.044715f * x * x * x);
    }
  }
  return x / (1 + __expf(-gate));
}

// What a gated unit multiplies its activated gate by.
__device__ inline float UpFactor(Activation activation, float up) {
  if (activation != Activation::kClampedSwiglu) return up;
  return 1 + copysignf(AtMost(fabsf(up), kSwigluLimit), up);
}

// The same row of both strips of a pair. The constructor starts the loads of the rows' constants,
// so a kernel that calls it early does not wait for them at its end.
class RowPair {
 public:
  RowPair() = default;

  __device__ RowPair(const Gemm& gemm, int pair, int row_in_strip, const Pass& pass = {}) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(gemm, pair, side);
      const PackedMatrix& matrix = gemm.matrices[strip.matrix];
      const int row = strip.index * kStripRows + row_in_strip;
      if (!strip.present || row >= matrix.rows) continue;
      rows_[side] = strip.first_row + row;
      factors_[side] = PackedMatrix::Offset(matrix.factors, OffsetOf(gemm, pass, side))[row];
      if (gemm.choice.type != GemmType::k16Bit) factors_[side] /= matrix.gains[row];
      if (gemm.bias != nullptr) biases_[side] = gemm.bias[pass.first_bias + rows_[side]];
    }
  }

  // What a token's outputs need from memory. Fetching that for several tokens before any is stored
  // makes it one wait.
  struct Fetched {
    float scale;
    float multipliers[2];
    float addends[2];
  };

  // `scales` stands in for those of the GEMM's operands.
  __device__ Fetched Fetch(const Gemm& gemm, const float* scales, int token) const {
    Fetched fetched{scales[token], {gemm.scale, gemm.scale}, {}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!IsStored(gemm, side)) continue;
      const int64_t index = token * gemm.output_stride + rows_[side];
      if (gemm.ups != nullptr)
        fetched.multipliers[side] *= UpFactor(gemm.activation, gemm.ups[index]);
      if (gemm.accumulate) fetched.addends[side] = gemm.output[index];
    }
    return fetched;
  }

  __device__ void Finish(const Gemm& gemm, int token, float2 sums, const Fetched& fetched) const {
    const float first =
        Activate(gemm.activation, fmaf(sums.x * factors_[0], fetched.scale, biases_[0]));
    const float second = fmaf(sums.y * factors_[1], fetched.scale, biases_[1]);
    float* output = gemm.output + token * gemm.output_stride;
    const auto store = [&](int side, float value) {
      output[rows_[side]] = fmaf(value, fetched.multipliers[side], fetched.addends[side]);
    };
    if (gemm.gated) {
      if (IsStored(gemm, 0)) store(0, first * UpFactor(gemm.activation, second));
      return;
    }
    if (IsStored(gemm, 0)) store(0, first);
    if (IsStored(gemm, 1)) store(1, Activate(gemm.activation, second));
  }

 private:
  static constexpr int kPadding = -1;

  __device__ bool IsStored(const Gemm& gemm, int side) const {
    return rows_[side] != kPadding && !(side == 1 && gemm.gated);
  }

  int rows_[2] = {kPadding, kPadding};
  float factors_[2] = {};
  float biases_[2] = {};
};

}  // namespace bitsift::gpu
