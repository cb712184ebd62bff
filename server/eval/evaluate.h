#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "base/progress.h"
#include "server/model/model.h"

namespace bitsift::eval {

struct EvaluateOptions {
  int context = 0;  // tokens in a window; 0: as many as the models' contexts hold
  int windows = 0;  // at most this many, from the start; 0: all
  std::optional<int64_t> weight_bits;  // for the model, as a request gives them
  bool check_head = false;             // not with a baseline
  Progress progress;
};

struct BaselineComparison {
  double perplexity = 0;      // the baseline's own
  double kl = 0;              // the mean of KL(baseline || model), in nats
  double top1_agreement = 0;  // the share of positions at which both like the same token best
};

// The shares of positions at which the selective head gives the whole head's token.
struct HeadAgreement {
  double greedy = 0;
  double top_k = 0;  // for the same draw among the most tokens that a shortlist serves
};

struct Evaluation {
  int windows = 0;
  int64_t tokens = 0;  // scored: all but the first of each window
  double perplexity = 0;
  std::optional<BaselineComparison> baseline;
  std::optional<HeadAgreement> head_agreement;
};

// `tokens` are windows end to end, each with its beginning-of-text token if the model has one. It
// scores each from an empty context. A part of a window at the end is left out, unless it is all
// there is. `baseline` may be null, and otherwise is another Model with the same vocabulary. No
// engine may be using either.
absl::StatusOr<Evaluation> Evaluate(model::Model& model, model::Model* baseline,
                                    std::span<const int32_t> tokens,
                                    const EvaluateOptions& options);

}  // namespace bitsift::eval
