// How far a back end may be from the reference.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/cpu/kernels.h"
#include "tests/kernels/backend_suite.h"
#include "tests/kernels/cases.h"

namespace bitsift {

// Rounding errors are independent, so an output is allowed this many of their deviations.
inline constexpr double kDeviations = 6;

// A bound on the deviation of a product's error, relative to that of the product.
inline double RelativeError(Arithmetic arithmetic, const LinearCase& spec) {
  // Each of the additions rounds, and so do the scales, the norm and the activation.
  double error = 0x1p-24 * (std::sqrt(spec.columns) + 4);
  for (const MatrixCase& matrix : spec.matrices) {
    const Codec codec = matrix.format.codec;
    const bool in_bytes = codec == Codec::kInt4 || codec == Codec::kInt8 || codec == Codec::kFp8;
    if (in_bytes && arithmetic == Arithmetic::kInt8) {
      // As below, for both operands. One scale serves a whole token, and a whole row of weights.
      error = std::max(error, std::sqrt(2.0) * 3.0 / 127 / std::sqrt(12.0));
    } else if (in_bytes && arithmetic == Arithmetic::kFp8) {
      // Both are rounded to steps of an eighth of their size at most.
      error = std::max(error, std::sqrt(2.0) / 8 / std::sqrt(12.0));
    } else if (arithmetic != Arithmetic::kInt8OrF32) {
      error = std::max(error, codec == Codec::kBf16 ? 0x1p-9 : 0x1p-11);
    } else if (cpu::MultipliesInIntegers(codec) &&
               (spec.norm != NormKind::kNone || matrix.input_map != 0)) {
      // Only a norm or an input map makes the inputs inexact. The largest of 32 is then under three
      // deviations, and is 127 steps; rounding to a step has a deviation of 1 / sqrt(12) of it.
      error = std::max(error, 3.0 / 127 / std::sqrt(12.0));
    }
  }
  return error;
}

inline testing::AssertionResult AllNear(const std::vector<float>& actual,
                                        const std::vector<float>& expected,
                                        const std::function<double(size_t)>& tolerance) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(actual.at(i) - expected[i]) <= tolerance(i))) {
      return testing::AssertionFailure()
             << "element " << i << " of " << expected.size() << " is " << actual[i] << ", expected "
             << expected[i] << " within " << tolerance(i);
    }
  }
  return testing::AssertionSuccess();
}

template <typename Problem, typename Case>
auto Solve(Backend& backend, const Case& spec) {
  Problem problem(backend, spec);
  problem.Run();
  return problem.Output();
}

}  // namespace bitsift
