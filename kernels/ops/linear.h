// A matrix multiplication (GEMM), fused with the norm before it and the epilogue after it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "base/check.h"
#include "kernels/ops/common.h"
#include "kernels/weights.h"

namespace bitsift {

inline constexpr int kMaxFusedMatrices = 4;

// Up to kMaxFusedMatrices matrices. The list is held by value, so that an operation can be kept and
// compared after its caller's array is gone.
class MatrixList {
 public:
  MatrixList() = default;
  MatrixList(const Weights* const* first, size_t count) : size_(count) {
    CHECK(count <= matrices_.size());
    for (size_t i = 0; i < count; ++i) matrices_[i] = first[i];
  }
  MatrixList(std::initializer_list<const Weights*> list) : MatrixList(list.begin(), list.size()) {}
  // From a vector, an array or a span.
  template <typename Range>
    requires requires(const Range& range, const Weights* const* first) { first = range.data(); }
  MatrixList(const Range& range) : MatrixList(range.data(), range.size()) {}  // NOLINT(google-*)

  const Weights* const* begin() const { return matrices_.data(); }
  const Weights* const* end() const { return begin() + size_; }
  size_t size() const { return size_; }
  const Weights* front() const { return matrices_[0]; }
  const Weights* operator[](size_t index) const { return matrices_[index]; }
  bool operator==(const MatrixList&) const = default;

 private:
  std::array<const Weights*, kMaxFusedMatrices> matrices_{};  // null from size_ on
  size_t size_ = 0;
};

// With x = norm(input), and y_i = weights[i] * x + its part of `bias`, gives
//   activation(y_0) * y_1                 if `gated`, for two matrices of one shape,
//   activation(y_0, y_1, ...)             side by side, otherwise.
// The matrices have the same number of columns, and may differ in format and input map.
struct LinearOp {
  int tokens = 0;
  const float* input = nullptr;         // [any][columns]
  const int32_t* input_rows = nullptr;  // [tokens], optional: the rows of `input` to take
  Norm norm;
  MatrixList weights;           // one or more
  const float* bias = nullptr;  // [all rows], optional
  Activation activation = Activation::kNone;
  bool gated = false;       // a gated linear unit, such as SwiGLU
  bool accumulate = false;  // add to `output`: the residual connection
  float* output = nullptr;  // [tokens][output_width()], apart from `input`
  float scale = 1;          // of the result, before it is added
  int coarse_tokens = 0;    // the first tokens, which read the weights at Precision::kCoarse
  // The fewest bits that the inputs of integer weights may be rounded to, on a device that has
  // DeviceInfo::rounds_inputs: 8, or 16 at twice the work.
  int input_bits = 8;
  // Nothing reads the output but the next operation of a list, which may then leave it undefined.
  bool has_transient_output = false;

  int64_t columns() const { return weights.front()->columns(); }
  int64_t total_rows() const {
    int64_t rows = 0;
    for (const Weights* matrix : weights) rows += matrix->rows();
    return rows;
  }
  int64_t output_width() const { return gated ? total_rows() / 2 : total_rows(); }
  bool operator==(const LinearOp&) const = default;
};

}  // namespace bitsift
