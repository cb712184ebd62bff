// From the moments of their inputs to the quantized matrices that read them.
#pragma once

#include <string>
#include <vector>

#include "server/quantize/methods/basis_change.h"
#include "server/quantize/methods/moments.h"
#include "server/quantize/recipe.h"

namespace bitsift::quantizer {

// What becomes of a matrix.
struct Choice {
  QuantFormat format;
  bool frozen = false;  // not refitted
};

// Squared outputs, on some rows.
struct OutputError {
  double noise = 0;  // that rounding added
  double signal = 0;
};

struct FitTarget {
  QuantMatrix* matrix;  // unquantized, until it is replaced
  Choice choice;
  OutputError* error;    // is added to
  BasisChange* basis;    // gets the steps that the inputs take
  bool is_gate = false;  // so small that it takes any scales that suit the other targets
};

struct FitProblem {
  std::vector<FitTarget> targets;
  std::span<float> bias;  // of all the targets, end to end, if they have one
  Moments moments;
  bool misses_outputs = false;  // or else inputs
  int64_t kept_inputs = 0;      // 0: all
  Indexes channels;             // as ChooseDivisors takes them; empty if inputs cannot be rescaled
};

// What the producer of the inputs must now do to them, in this order.
struct InputChange {
  Indexes kept;  // empty: all
  Row divisors;  // empty: none
};

// Distills, prunes, rescales and rounds, as the recipe asks. With no tokens, it can only prune by
// the size of the weights, and round.
absl::StatusOr<InputChange> Fit(FitProblem problem, const Recipe& recipe, ThreadPool& pool);

}  // namespace bitsift::quantizer
