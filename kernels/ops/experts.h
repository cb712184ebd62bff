// Mixtures of experts.
#pragma once

#include <cstdint>

#include "kernels/ops/common.h"
#include "kernels/weights.h"

namespace bitsift {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;

// The experts that tokens go to.
struct Routes {
  int choices = 0;             // for each token; at most kMaxChosenExperts
  int32_t* experts = nullptr;  // [tokens][choices], distinct for a token
  float* weights = nullptr;    // [tokens][choices]

  bool operator==(const Routes&) const = default;
};

// Chooses each token's experts by their logits, the best first and the lowest among equals, and
// weighs them by the softmax over all. A NaN reaches the weights, and leaves the experts valid.
struct RouteOp {
  int tokens = 0;
  int experts = 0;                // at most kMaxExperts
  const float* logits = nullptr;  // [tokens][experts]
  bool renormalize = false;       // so that a token's weights add up to 1
  Routes routes;

  bool operator==(const RouteOp&) const = default;
};

// One layer's experts: three stacks with a slice for each. `gate` and `up` have one format, and
// the same input maps.
struct ExpertWeights {
  const Weights* gate = nullptr;
  const Weights* up = nullptr;
  const Weights* down = nullptr;

  bool operator==(const ExpertWeights&) const = default;
};

// With x = norm(residual), adds to each token's residual, for each of its experts in order,
//   scale * weight * down * (activation(gate * x) * (up * x)).
// Experts that no token goes to are not read.
struct ExpertsOp {
  int tokens = 0;
  float* residual = nullptr;  // [tokens][weights.gate->columns()]
  Norm norm;
  Routes routes;
  ExpertWeights weights;
  Activation activation = Activation::kNone;
  float scale = 1;
  int coarse_tokens = 0;  // as in LinearOp
  int input_bits = 8;     // as in LinearOp

  bool operator==(const ExpertsOp&) const = default;
};

}  // namespace bitsift
