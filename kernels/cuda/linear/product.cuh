// Which rows a pair of strips holds, and how their sums become outputs.
#pragma once

#include "kernels/cuda/linear/product.h"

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
      if (product.choice.activations != GemmType::k16Bit) factors_[side] /= matrix.gains[row];
      if (product.bias != nullptr) biases_[side] = product.bias[rows_[side]];
    }
  }

  // What a token's outputs need from memory. Fetching that for several tokens before any is stored
  // makes it one wait.
  struct Fetched {
    float scale;
    float multipliers[2];
    float addends[2];
  };

  // `scales` stands in for those of the product's operands.
  __device__ Fetched Fetch(const Product& product, const float* scales, int token) const {
    Fetched fetched{scales[token], {product.scale, product.scale}, {}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!IsStored(product, side)) continue;
      const int64_t index = token * product.output_stride + rows_[side];
      if (product.gates != nullptr) fetched.multipliers[side] *= product.gates[index];
      if (product.accumulate) fetched.addends[side] = product.output[index];
    }
    return fetched;
  }

  __device__ void Finish(const Product& product, int token, float2 sums,
                         const Fetched& fetched) const {
    const float first =
        Activate(product.activation, fmaf(sums.x * factors_[0], fetched.scale, biases_[0]));
    const float second = fmaf(sums.y * factors_[1], fetched.scale, biases_[1]);
    float* output = product.output + token * product.output_stride;
    const auto store = [&](int side, float value) {
      output[rows_[side]] = fmaf(value, fetched.multipliers[side], fetched.addends[side]);
    };
    if (IsStored(product, 0)) store(0, product.gated ? first * second : first);
    if (IsStored(product, 1)) store(1, Activate(product.activation, second));
  }

 private:
  static constexpr int kPadding = -1;

  __device__ bool IsStored(const Product& product, int side) const {
    return rows_[side] != kPadding && !(side == 1 && product.gated);
  }

  int rows_[2] = {kPadding, kPadding};
  float factors_[2] = {};
  float biases_[2] = {};
};

}  // namespace bitsift::gpu
