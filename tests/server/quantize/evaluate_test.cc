#include "server/eval/evaluate.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "server/eval/windows.h"
#include "tests/testing.h"

namespace bitsift::quantizer {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;
using Tokens = std::vector<int32_t>;

// The probability of the second token after the first.
using Bigrams = std::array<std::array<double, 2>, 2>;
constexpr Bigrams kSticky = {{{0.75, 0.25}, {0.125, 0.875}}};
constexpr Bigrams kLikesZero = {{{0.9, 0.1}, {0.6, 0.4}}};

// A model of two tokens, whose figures can be worked out on paper.
class BigramModel final : public model::Model {
 public:
  explicit BigramModel(const Bigrams& bigrams) : bigrams_(bigrams) {}

  const model::StepLimits& limits() const override { return step_limits; }
  const model::ModelInfo& info() const override { return info_; }
  int logit_rows() const override { return rows; }

  void Submit(const model::StepPlan& plan) override {
    const model::StepPlan::Run run = plan.runs.at(0);
    runs.emplace_back(run.position, run.length);
    EXPECT_EQ(plan.pages.at(0).size(), model::PagesFor(run.end()));
    results_.Reset(plan);
    logits_.clear();
    for (size_t row = 0; row < plan.samples.size(); ++row) {
      const auto& next = bigrams_.at(plan.tokens.at(plan.samples[row].token));
      const int32_t token = plan.samples[row].forced_token;
      const auto logprob = static_cast<float>(std::log(next.at(token)));
      results_.samples()[row] = {std::isfinite(logprob) ? token : kNoToken, logprob};
      // Shifted so far that a softmax which did not take off the maximum would overflow.
      for (const double probability : next) logits_.push_back(std::log(probability) + 100);
    }
  }

  absl::StatusOr<std::span<const model::RunResult>> Collect() override { return results_.runs(); }

  absl::Status ReadLogits(std::span<float> logits) override {
    EXPECT_LE(results_.samples().size(), rows);
    EXPECT_EQ(logits.size(), logits_.size());
    std::ranges::copy(logits_, logits.begin());
    return absl::OkStatus();
  }

  model::StepLimits step_limits = {.tokens = 20,
                                   .sequences = 1,
                                   .context = 48,
                                   .groups = {model::StateSpec{}},
                                   .pages = 3,
                                   .history_pages = 3,
                                   .vocabulary = 2};
  int rows = 20;
  std::vector<std::pair<int, int>> runs;  // the position and length of each

 private:
  Bigrams bigrams_;
  model::ModelInfo info_;
  model::StepResults results_;
  std::vector<float> logits_;
};

TEST(Windows, EachStartsWithThePrefixOnce) {
  const Tokens bos = {9};
  EXPECT_THAT(eval::CutWindows(Tokens{9, 1, 2, 3, 4, 9, 5, 6, 7}, {bos, 3}),
              ElementsAre(Tokens{9, 1, 2}, Tokens{9, 3, 4}, Tokens{9, 5, 6}, Tokens{9, 7}));
  EXPECT_THAT(eval::CutWindows(Tokens{1, 2, 3, 4, 5}, {bos, 3, 5}),
              ElementsAre(Tokens{9, 1, 2}, Tokens{9, 3}));
  const Tokens text = {1, 2, 3, 4, 5, 6, 7};
  EXPECT_EQ(eval::JoinWindows(eval::CutWindows(text, {.width = 3})), text);
}

TEST(Evaluate, ScoresAllButTheFirstTokenOfEachWholeWindow) {
  BigramModel model(kSticky);
  const Tokens tokens = {0, 0, 1, /**/ 1, 1, 0, /**/ 0, 1};
  ASSERT_OK_AND_ASSIGN(const eval::Evaluation all,
                       eval::Evaluate(model, nullptr, tokens, {.context = 3}));
  EXPECT_EQ(all.windows, 2);
  EXPECT_EQ(all.tokens, 4);
  EXPECT_NEAR(all.perplexity, std::pow(0.75 * 0.25 * 0.875 * 0.125, -0.25), 1e-6);
  EXPECT_FALSE(all.baseline);

  ASSERT_OK_AND_ASSIGN(const eval::Evaluation first,
                       eval::Evaluate(model, nullptr, tokens, {.context = 3, .windows = 1}));
  EXPECT_NEAR(first.perplexity, std::pow(0.75 * 0.25, -0.5), 1e-6);
}

TEST(Evaluate, ATextShorterThanAWindowIsOneWindow) {
  BigramModel model(kSticky);
  ASSERT_OK_AND_ASSIGN(const eval::Evaluation result,
                       eval::Evaluate(model, nullptr, Tokens{1, 0}, {}));
  EXPECT_EQ(result.tokens, 1);
  EXPECT_NEAR(result.perplexity, 8, 1e-5);
}

TEST(Evaluate, CutsWindowsIntoStepsAndReportsProgress) {
  BigramModel model(kSticky);
  std::vector<int64_t> progress;
  const auto record = [&](std::string_view, int64_t done, int64_t) { progress.push_back(done); };
  ASSERT_OK(eval::Evaluate(model, nullptr, Tokens(100), {.progress = record}).status());
  using Run = std::pair<int, int>;
  EXPECT_THAT(model.runs, ElementsAre(Run(0, 20), Run(20, 20), Run(40, 7), Run(0, 20), Run(20, 20),
                                      Run(40, 7)));
  EXPECT_THAT(progress, ElementsAre(0, 20, 40, 47, 67, 87, 94));
}

TEST(Evaluate, ComparesWithABaselineInStepsThatBothCanRead) {
  BigramModel model(kLikesZero);
  BigramModel baseline(kSticky);
  baseline.rows = 3;
  ASSERT_OK_AND_ASSIGN(const eval::Evaluation result,
                       eval::Evaluate(model, &baseline, Tokens{0, 0, 0, 1, 1}, {}));
  const double after_zero = 0.75 * std::log(0.75 / 0.9) + 0.25 * std::log(0.25 / 0.1);
  const double after_one = 0.125 * std::log(0.125 / 0.6) + 0.875 * std::log(0.875 / 0.4);
  EXPECT_NEAR(result.baseline.value().kl, (3 * after_zero + after_one) / 4, 1e-5);
  EXPECT_EQ(result.baseline->top1_agreement, 0.75);
  EXPECT_NEAR(result.baseline->perplexity, std::pow(0.75 * 0.75 * 0.25 * 0.875, -0.25), 1e-6);
  EXPECT_NEAR(result.perplexity, std::pow(0.9 * 0.9 * 0.1 * 0.4, -0.25), 1e-6);
}

TEST(Evaluate, NamesWhatItCannotScore) {
  BigramModel model(kSticky);
  const auto expect_invalid = [&](model::Model* baseline, const Tokens& tokens,
                                  const eval::EvaluateOptions& options, const char* message) {
    EXPECT_THAT(eval::Evaluate(model, baseline, tokens, options).status(),
                IsError(StatusCode::kInvalidArgument, message));
  };
  expect_invalid(nullptr, {0}, {}, "at least 2 tokens, but has 1");
  expect_invalid(nullptr, {0, 2}, {}, "token id 2 is out of range");
  expect_invalid(nullptr, {-1, 1}, {}, "token id -1 is out of range");
  expect_invalid(nullptr, {0, 1}, {.context = 1}, "but has 1");
  expect_invalid(nullptr, {0, 1}, {.context = 49}, "the context of 48, but has 49");
  expect_invalid(nullptr, {0, 1}, {.windows = -1}, "must not be negative");

  BigramModel baseline({{{1, 0}, {1, 0}}});
  EXPECT_THAT(eval::Evaluate(model, &baseline, Tokens{0, 1}, {}).status(),
              IsError(StatusCode::kInternal, "the baseline's logits are not finite"));
  baseline.step_limits.vocabulary = 3;
  expect_invalid(&baseline, {0, 1}, {}, "a vocabulary of 3 tokens, but the model has 2");
}

}  // namespace
}  // namespace bitsift::quantizer
