// Rounding a matrix so that its outputs, and not its weights, change least.
#pragma once

#include "server/quantize/methods/algebra.h"

namespace bitsift::quantizer {

// Each weight goes to its nearest code, under the scale that gave its group the least squared error
// among several that clip more or less. A column's error counts as often as its importance says.
absl::StatusOr<QuantMatrix> RoundWeighted(const Matrix& weights, const Row& importance,
                                          QuantFormat format, ThreadPool& pool);

// GPTQ: the same, but the columns that are not yet rounded make up for each error. Groups go in the
// order of their largest inputs, and so do the columns of a group, so serving needs no permutation.
// `hessian` is already damped.
absl::StatusOr<QuantMatrix> RoundWithFeedback(const Matrix& weights, const Matrix& hessian,
                                              QuantFormat format, ThreadPool& pool);

}  // namespace bitsift::quantizer
