// SmoothQuant and AWQ. Both divide each input by a number and multiply its column by the same, and
// differ in how they choose it.
#pragma once

#include "server/quantize/methods/moments.h"
#include "server/quantize/recipe.h"

namespace bitsift::quantizer {

// Some rows of a matrix that reads the inputs, and how it will be rounded.
struct RowSample {
  Matrix rows;
  QuantFormat format;
  float share = 1;  // how many of the matrix's rows each stands for
};

inline constexpr int64_t kSampledRows = 64;

// `channels` says which channel of their producer each input is: those of one get one divisor.
// `peak` and `hessian` are as in Moments.
absl::StatusOr<Row> ChooseDivisors(const Stages& stages, std::span<const RowSample> samples,
                                   const Row& peak, const Matrix& hessian, const Indexes& channels,
                                   ThreadPool& pool);

// The mean squared output of these rows, summed over them.
double OutputEnergy(const Matrix& rows, const Matrix& hessian, ThreadPool& pool);

}  // namespace bitsift::quantizer
