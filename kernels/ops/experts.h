// Mixtures of experts.
#pragma once

#include <cstdint>

#include "kernels/ops/common.h"
#include "kernels/weights.h"

namespace bitsift {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxChosenExperts = 32;
inline constexpr int kMaxExpertGroups = 32;

// The experts that tokens go to.
struct Routes {
  int choices = 0;             // for each token; at most kMaxChosenExperts
  int32_t* experts = nullptr;  // [tokens][choices], distinct for a token
  float* weights = nullptr;    // [tokens][choices]

  bool operator==(const Routes&) const = default;
};

// How a router's logits become scores.
enum class Scoring { kSoftmax, kSigmoid };

// Chooses each token's experts by their scores, the best first and the lowest among equals, and
// weighs them by those scores. With no bias and no groups, the choice is by the logits, which keeps
// apart the scores that round to one number. A NaN reaches the weights, and leaves the experts
// valid.
struct RouteOp {
  int tokens = 0;
  int experts = 0;                // at most kMaxExperts
  const float* logits = nullptr;  // [tokens][experts + extra_width]
  bool renormalize = false;       // so that a token's weights add up to 1
  Routes routes;
  int extra_width = 0;
  Scoring scoring = Scoring::kSoftmax;
  const float* bias = nullptr;  // [experts], optional: added to the scores only to choose
  // Neighbouring experts form groups of at least two, up to kMaxExpertGroups. A group scores the
  // sum of its best two, with the bias, and only the best groups' experts can be chosen. Those
  // groups have at least routes.choices experts.
  int groups = 1;
  int chosen_groups = 1;
  const float* factors = nullptr;  // [experts], optional: of the weights, after all else

  bool operator==(const RouteOp&) const = default;
};

// One layer's experts: stacks with a slice for each. `gate` and `up` have the same input maps, and
// may differ in format. Experts that are not gated have no `up`, and their first matrix in `gate`.
struct ExpertWeights {
  const Weights* gate = nullptr;
  const Weights* up = nullptr;
  const Weights* down = nullptr;

  bool operator==(const ExpertWeights&) const = default;
};

// With x = norm(input), adds to each token's output, for each of its experts in order,
//   scale * weight * (down * hidden + output bias),
// where `hidden` is what a LinearOp gives for x with the expert's gate, up and input bias. Experts
// that no token goes to are not read.
struct ExpertsOp {
  int tokens = 0;
  const float* input = nullptr;  // [tokens][weights.gate->columns()]
  Norm norm;
  Routes routes;
  ExpertWeights weights;
  const float* input_bias = nullptr;   // [experts][the rows of gate, then of up], optional
  const float* output_bias = nullptr;  // [experts][the rows of down], optional
  Activation activation = Activation::kNone;
  bool accumulate = true;   // or else the output starts from zeros, and is not read
  float* output = nullptr;  // as wide as `input`, and perhaps the same array
  float scale = 1;
  int coarse_tokens = 0;  // as in LinearOp
  int input_bits = 8;     // as in LinearOp

  bool operator==(const ExpertsOp&) const = default;
};

}  // namespace bitsift
