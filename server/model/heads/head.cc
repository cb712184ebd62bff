#include "server/model/heads/head.h"

#include <algorithm>

#include "base/status.h"

namespace bitsift {

absl::StatusOr<Head> Head::Create(Backend& backend, const ModelWeights& weights,
                                  const ModelConfig& config, const MemoryPlan& plan) {
  Head head(backend, weights, config, plan.logit_rows);
  head.input_bits_ = plan.input_bits;
  ASSIGN_OR_RETURN(head.mixed_, backend.Allocate(plan.mixed));
  ASSIGN_OR_RETURN(head.logits_, backend.Allocate(plan.logits));
  ASSIGN_OR_RETURN(head.alternatives_, backend.Allocate(plan.alternatives));
  ASSIGN_OR_RETURN(head.shortlists_, backend.Allocate(plan.shortlists));
  return head;
}

// A slice of rows at a time: a whole prompt's logits would take more memory than its KV cache.
void Head::Sample(const StepInputs& inputs, const float* residual, const int32_t* history,
                  SampleResult* results, uint32_t* rescored_rows) {
  for (int first = 0; first < inputs.samples; first += rows_) {
    const int rows = std::min(rows_, inputs.samples - first);
    ComputeLogits(inputs, residual, first, first + rows, rescored_rows);
    if (mean_ != nullptr) AddMeanLogit(residual, inputs.sample_tokens + first, rows);
    // Capping keeps the order, so the scan could do without it.
    if (cap_ > 0) Run(SoftCapOp{int64_t{rows} * vocabulary(), As<float>(logits_), cap_});
    if (inputs.biases != nullptr) {
      Run(BiasOp{rows, vocabulary(), As<float>(logits_), inputs.bias_starts + first,
                 inputs.biases});
    }
    if (inputs.wants_alternatives) {
      const int count = alternative_count();
      Run(ShortlistOp{rows, vocabulary(), logits(), count, As<int32_t>(shortlists_)});
      Run(LogprobsOp{rows, vocabulary(), logits(), count, As<int32_t>(shortlists_),
                     As<TokenLogprob>(alternatives_) + int64_t{first} * count});
    }
    Run(SampleOp{.batch = inputs.batch,
                 .rows = rows,
                 .vocabulary = vocabulary(),
                 .logits = As<float>(logits_),
                 .row_tokens = inputs.sample_tokens + first,
                 .requests = inputs.sample_requests + first,
                 .history = history,
                 .results = results + first});
  }
}

// The softmax would not miss it, but a cap and a repetition penalty depend on the logits' size.
void Head::AddMeanLogit(const float* residual, const int32_t* tokens, int rows) {
  const bool mixes = !mixer_->matrices.empty();
  Run(LinearOp{.tokens = rows,
               .input = mixes ? As<float>(mixed_) : residual,
               .input_rows = mixes ? nullptr : tokens,
               .norm = weights_->norm,
               .weights = {&mean_, 1},
               .output = As<float>(shortlists_),
               .scale = scale_,
               .input_bits = input_bits_});
  Run(BiasOp{.rows = rows,
             .vocabulary = vocabulary(),
             .logits = As<float>(logits_),
             .offsets = As<float>(shortlists_)});
}

void Head::ComputeLogits(const StepInputs& inputs, const float* residual, int first, int end,
                         uint32_t* rescored_rows) {
  const auto start_of = [&](HeadMode mode) {
    return std::clamp(inputs.mode_starts[static_cast<int>(mode)], first, end);
  };
  const bool mixes = !mixer_->matrices.empty();
  if (mixes) {
    Run(LinearOp{.tokens = end - first,
                 .input = residual,
                 .input_rows = inputs.sample_tokens + first,
                 .norm = mixer_->norm,
                 .weights = mixer_->matrices,
                 .bias = mixer_->bias,
                 .output = As<float>(mixed_),
                 .input_bits = input_bits_});
  }
  const int64_t hidden = weights_->matrices[0]->columns();
  // For the samples in [begin, stop), of which those before `full` are coarse.
  const auto product = [&](int begin, int full, int stop) {
    return LinearOp{.tokens = stop - begin,
                    .input = mixes ? As<float>(mixed_) + (begin - first) * hidden : residual,
                    .input_rows = mixes ? nullptr : inputs.sample_tokens + begin,
                    .norm = weights_->norm,
                    .weights = weights_->matrices,
                    .bias = weights_->bias,
                    .output = As<float>(logits_) + int64_t{begin - first} * vocabulary(),
                    .scale = scale_,
                    .coarse_tokens = full - begin,
                    .input_bits = input_bits_};
  };

  const int allowed = start_of(HeadMode::kAllowedCoarse);
  if (first < allowed) Run(product(first, start_of(HeadMode::kWhole), allowed));
  // Before the rescoring, whose threshold must come from tokens that are allowed.
  if (inputs.masks != nullptr) {
    Run(MaskOp{allowed - first, vocabulary(), As<float>(logits_), inputs.row_masks + first,
               inputs.masks});
  }

  if (const int scanned = start_of(HeadMode::kScanned); scanned < start_of(HeadMode::kWhole)) {
    Run(RescoreOp{product(scanned, scanned, start_of(HeadMode::kWhole)),
                  inputs.sample_requests + scanned, As<float>(shortlists_), rescored_rows});
  }

  if (allowed == end) return;
  const int done = allowed - inputs.mode_starts[static_cast<int>(HeadMode::kAllowedCoarse)];
  Run(ChosenRowsOp{product(allowed, start_of(HeadMode::kAllowed), end), inputs.most_allowed,
                   inputs.allowed_starts + done, inputs.allowed});
}

}  // namespace bitsift
