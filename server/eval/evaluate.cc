#include "server/eval/evaluate.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "base/status.h"
#include "server/model/checks/divergence.h"
#include "server/model/run/plan_builder.h"

namespace bitsift::eval {
namespace {

// After each token, a greedy sample and a top-k one are each drawn twice: from the whole head,
// which asking for a log-probability forces, and from the selective one.
class HeadCheck {
 public:
  static constexpr int kSamplesPerPosition = 4;

  // For the first `positions` tokens of the builder's last run.
  void AddSamples(int positions, model::PlanBuilder& builder) {
    steerings_.clear();
    for (int i = 0; i < positions; ++i) {
      const SamplingSettings top_k = {.top_k = kMaxRescoredTopK, .seed = positions_++};
      for (const SamplingSettings& settings : {SamplingSettings{.temperature = 0}, top_k}) {
        steerings_.push_back({.settings = settings, .wants_logprob = true});
        steerings_.push_back({.settings = settings});
      }
    }
    for (int i = 0; i < std::ssize(steerings_); ++i)
      builder.AddSample(i / kSamplesPerPosition, &steerings_[i]);
  }

  void Count(std::span<const SampleResult> results) {
    for (size_t i = 0; i < results.size(); i += kSamplesPerPosition) {
      greedy_ += results[i].token == results[i + 1].token ? 1 : 0;
      top_k_ += results[i + 2].token == results[i + 3].token ? 1 : 0;
    }
  }

  HeadAgreement agreement() const {
    const auto positions = static_cast<double>(positions_);
    return {greedy_ / positions, top_k_ / positions};
  }

 private:
  std::vector<model::Steering> steerings_;
  uint64_t positions_ = 0;
  int64_t greedy_ = 0;
  int64_t top_k_ = 0;
};

// Adds up one model's log-probabilities of windows, a chunk at a time. It does not go through an
// engine, because a comparison needs the whole logits of the same chunk from two models.
class Scorer {
 public:
  Scorer(model::Model& model, const char* name, Precision precision = Precision::kFull)
      : model_(model), name_(name), precision_(precision), builder_(model.limits()) {}

  // The longest chunk at `begin` that the KV cache has room for.
  int MostTokens(int begin) const { return builder_.MostTokens(0, begin); }

  // Scores the tokens that follow positions [begin, end). Those before must have been run.
  absl::Status Run(std::span<const int32_t> window, int begin, int end,
                   HeadCheck* head_check = nullptr) {
    length_ = end - begin;
    builder_.AddRun(0, begin, window.subspan(begin, length_), precision_);
    for (int i = 0; i < length_; ++i) builder_.AddSample(i, &scored_, window[begin + i + 1]);
    if (head_check != nullptr) head_check->AddSamples(length_, builder_);
    model::StepPlan plan = builder_.TakePlan();
    plan.always_scans = head_check != nullptr;

    model_.Submit(plan);
    ASSIGN_OR_RETURN(const std::span<const model::RunResult> runs, model_.Collect());
    const std::span<const SampleResult> results = runs.front().samples;
    for (const SampleResult& result : results.first(length_)) {
      if (result.token == kNoToken) {
        return absl::InternalError(absl::StrFormat("the %s's logits are not finite", name_));
      }
      total_logprob_ += result.logprob;
    }
    if (head_check != nullptr) head_check->Count(results.subspan(length_));
    return absl::OkStatus();
  }

  // The logits of the last run, [positions][vocabulary], which must have had no head check.
  absl::StatusOr<std::span<const float>> ReadLogits() {
    logits_.resize(int64_t{length_} * model_.limits().vocabulary);
    RETURN_IF_ERROR(model_.ReadLogits(logits_));
    return std::span<const float>(logits_);
  }

  double Perplexity(int64_t tokens) const { return std::exp(-total_logprob_ / tokens); }

 private:
  model::Model& model_;
  const char* name_;
  Precision precision_;
  model::PlanBuilder builder_;
  const model::Steering scored_ = {.wants_logprob = true};
  int length_ = 0;  // of the last run
  std::vector<float> logits_;
  double total_logprob_ = 0;
};

// Sums over positions.
struct Divergence {
  double kl = 0;
  int64_t agreements = 0;

  void AddPosition(std::span<const float> baseline, std::span<const float> model) {
    const auto baseline_best = std::ranges::max_element(baseline);
    const auto model_best = std::ranges::max_element(model);
    if (baseline_best - baseline.begin() == model_best - model.begin()) ++agreements;
    kl += model::KlDivergence(baseline, model);
  }

  absl::Status AddLastRun(Scorer& baseline, Scorer& model, size_t vocabulary) {
    ASSIGN_OR_RETURN(const std::span<const float> baseline_logits, baseline.ReadLogits());
    ASSIGN_OR_RETURN(const std::span<const float> model_logits, model.ReadLogits());
    for (size_t row = 0; row < model_logits.size(); row += vocabulary) {
      AddPosition(baseline_logits.subspan(row, vocabulary), model_logits.subspan(row, vocabulary));
    }
    return absl::OkStatus();
  }
};

// What both models can do: `tokens` is the most that a step can score.
absl::StatusOr<model::StepLimits> CommonLimits(const model::Model& model,
                                               const model::Model* baseline) {
  model::StepLimits limits = model.limits();
  if (baseline == nullptr) return limits;
  const model::StepLimits& other = baseline->limits();
  if (other.vocabulary != limits.vocabulary) {
    return Invalid("the baseline has a vocabulary of %d tokens, but the model has %d",
                   other.vocabulary, limits.vocabulary);
  }
  limits.context = std::min(limits.context, other.context);
  limits.tokens =
      std::min({limits.tokens, other.tokens, model.logit_rows(), baseline->logit_rows()});
  return limits;
}

absl::Status CheckInput(std::span<const int32_t> tokens, const EvaluateOptions& options,
                        const model::StepLimits& limits) {
  if (options.context != 0 && (options.context < 2 || options.context > limits.context)) {
    return Invalid("a window must have from 2 tokens to the context of %d, but has %d",
                   limits.context, options.context);
  }
  if (limits.context < 2) return Invalid("a context of %d cannot score a token", limits.context);
  if (options.windows < 0) {
    return Invalid("the number of windows must not be negative, but is %d", options.windows);
  }
  if (tokens.size() < 2) {
    return Invalid("the text must have at least 2 tokens, but has %d", tokens.size());
  }
  const auto [least, most] = std::ranges::minmax(tokens);
  if (least < 0 || most >= limits.vocabulary) {
    return Invalid("token id %d is out of range: expected 0 to %d", least < 0 ? least : most,
                   limits.vocabulary - 1);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Evaluation> Evaluate(model::Model& model, model::Model* baseline,
                                    std::span<const int32_t> tokens,
                                    const EvaluateOptions& options) {
  ASSIGN_OR_RETURN(const model::StepLimits limits, CommonLimits(model, baseline));
  RETURN_IF_ERROR(CheckInput(tokens, options, limits));
  const int64_t width =
      std::min<int64_t>(options.context > 0 ? options.context : limits.context, std::ssize(tokens));
  int64_t windows = std::ssize(tokens) / width;
  if (options.windows > 0) windows = std::min<int64_t>(windows, options.windows);
  const int positions = static_cast<int>(width) - 1;
  const int64_t scored = windows * positions;

  ASSIGN_OR_RETURN(const Precision precision, PrecisionFor(options.weight_bits, limits.codec));
  // A server scans only in small steps. In larger ones than this, a GPU rounds the whole head's
  // weights to f16, which the check would count against the scan.
  constexpr int kMostExactSamples = 16;
  const int samples =
      limits.asynchronous ? std::min(limits.tokens, kMostExactSamples) : limits.tokens;
  const int chunk =
      options.check_head ? samples / (1 + HeadCheck::kSamplesPerPosition) : limits.tokens;
  if (options.check_head && (!model.info().selective_head || precision != Precision::kFull ||
                             baseline != nullptr || chunk == 0)) {
    return Invalid("checking the head needs a selective one, full precision and no baseline");
  }

  Scorer scorer(model, "model", precision);
  HeadCheck head_check;
  std::optional<Scorer> baseline_scorer;
  if (baseline != nullptr) baseline_scorer.emplace(*baseline, "baseline");
  Divergence divergence;
  for (int64_t index = 0; index < windows; ++index) {
    const std::span<const int32_t> window = tokens.subspan(index * width, width);
    for (int begin = 0, end = 0; begin < positions; begin = end) {
      if (options.progress) options.progress("Evaluating", index * positions + begin, scored);
      end = begin + std::min({chunk, positions - begin, scorer.MostTokens(begin)});
      if (baseline_scorer) end = std::min(end, begin + baseline_scorer->MostTokens(begin));
      RETURN_IF_ERROR(scorer.Run(window, begin, end, options.check_head ? &head_check : nullptr));
      if (!baseline_scorer) continue;
      RETURN_IF_ERROR(baseline_scorer->Run(window, begin, end));
      RETURN_IF_ERROR(divergence.AddLastRun(*baseline_scorer, scorer, limits.vocabulary));
    }
  }
  if (options.progress) options.progress("Evaluating", scored, scored);

  Evaluation evaluation{.windows = static_cast<int>(windows),
                        .tokens = scored,
                        .perplexity = scorer.Perplexity(scored)};
  if (options.check_head) evaluation.head_agreement = head_check.agreement();
  if (baseline_scorer) {
    evaluation.baseline = {.perplexity = baseline_scorer->Perplexity(scored),
                           .kl = divergence.kl / scored,
                           .top1_agreement = static_cast<double>(divergence.agreements) / scored};
  }
  return evaluation;
}

}  // namespace bitsift::eval
