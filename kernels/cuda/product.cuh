// Which rows a pair of strips holds, and how their sums become outputs.
#pragma once

#include "kernels/cuda/product.h"

namespace bitsift::gpu {

struct Strip {
  int matrix;
  int index;      // in the matrix
  int first_row;  // of the matrix, among the rows of all
  // False past the end of the product. It then names the last strip, which is safe to read.
  bool present;
};

__device__ inline Strip StripOf(const Product& product, int pair, int side) {
  Strip strip{0, 2 * pair + side, 0, true};
  if (product.gated) {
    strip = {side, pair, side * product.matrices[0].rows, true};
  } else {
#pragma unroll
    for (int i = 0; i + 1 < kMaxFusedMatrices; ++i) {
      const PackedMatrix& matrix = product.matrices[i];
      if (strip.matrix == i && i + 1 < product.matrix_count && strip.index >= matrix.strips) {
        strip = {i + 1, strip.index - matrix.strips, strip.first_row + matrix.rows, true};
      }
    }
  }
  const int last = product.matrices[strip.matrix].strips - 1;
  return {strip.matrix, min(strip.index, last), strip.first_row, strip.index <= last};
}

__device__ inline int64_t OffsetOf(const Product& product, const Pass& pass, int side) {
  return product.gated && side == 1 ? pass.offsets[1] : pass.offsets[0];
}

__device__ inline float Activate(Activation activation, float x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kGelu) return 0.5f * x * (1 + erff(0.70710678f * x));
  // GELU's (1 + tanh(y)) / 2 is the logistic function of 2y.
  const float gate = activation == Activation::kSilu ? x : 1.5957691f * (x + 0.044715f * x * x * x);
  return x / (1 + __expf(-gate));
}

// The same row of both strips of a pair. Making it starts the loads of the rows' constants, so a
// kernel that makes it early does not wait for them at its end.
class RowPair {
 public:
  RowPair() = default;

  __device__ RowPair(const Product& product, int pair, int row_in_strip, const Pass& pass = {}) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Strip strip = StripOf(product, pair, side);
      const PackedMatrix& matrix = product.matrices[strip.matrix];
      const int row = strip.index * kStripRows + row_in_strip;
      if (!strip.present || row >= matrix.rows) continue;
      rows_[side] = strip.first_row + row;
      factors_[side] = PackedMatrix::Offset(matrix.factors, OffsetOf(product, pass, side))[row];
      if (product.bias != nullptr) biases_[side] = product.bias[rows_[side]];
    }
  }

  __device__ void Finish(const Product& product, int token, float2 sums) const {
    const float scale = product.operands.scales[token];
    const float first = Activate(product.activation, sums.x * factors_[0] * scale + biases_[0]);
    const float second = sums.y * factors_[1] * scale + biases_[1];
    Store(product, token, rows_[0], product.gated ? first * second : first);
    if (!product.gated) Store(product, token, rows_[1], Activate(product.activation, second));
  }

 private:
  static constexpr int kPadding = -1;

  __device__ static void Store(const Product& product, int token, int row, float value) {
    if (row == kPadding) return;
    const int64_t index = token * product.output_stride + row;
    value *= product.scale;
    if (product.gates != nullptr) value *= product.gates[index];
    product.output[index] = product.accumulate ? product.output[index] + value : value;
  }

  int rows_[2] = {kPadding, kPadding};
  float factors_[2] = {};
  float biases_[2] = {};
};

}  // namespace bitsift::gpu
