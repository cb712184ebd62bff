// A large part that all rows of a head share, or all its inputs, must not cost it precision.

#include <algorithm>

#include "tests/kernels/device_data.h"
#include "tests/server/model/offset_heads.h"

namespace bitsift::model {
namespace {

constexpr int kTokens = kPageTokens;

std::vector<float> LogitsOf(const std::filesystem::path& folder, const char* head_format) {
  const ModelOptions options{.weights = {*ParseFormat("f32"), *ParseFormat(head_format)}};
  const auto model = Load(folder, "reference", options);
  std::vector<int32_t> tokens(kTokens);
  for (int i = 0; i < kTokens; ++i) tokens[i] = 7 * i + 3;
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(model->limits());
  builder.AddRun(0, 0, tokens);
  for (int i = 0; i < kTokens; ++i) builder.AddSample(i, &scored);
  RunStep(*model, builder);
  std::vector<float> logits(int64_t{kTokens} * model->limits().vocabulary);
  Require(model->ReadLogits(logits));
  return logits;
}

// What rounding the head does to the logits, at worst.
struct Errors {
  float spread = 0;  // between the errors of two logits of a token, which is all the softmax sees
  float share = 0;   // of the largest logit; a repetition penalty and a cap see that too
};

Errors ErrorsOf(const std::filesystem::path& folder) {
  const std::vector<float> exact = LogitsOf(folder, "f32");
  std::vector<float> errors = LogitsOf(folder, "int4+4");
  std::ranges::transform(errors, exact, errors.begin(), std::minus());
  const float largest = std::max(std::ranges::max(exact), -std::ranges::min(exact));
  const size_t vocabulary = exact.size() / kTokens;
  Errors worst;
  for (size_t first = 0; first < errors.size(); first += vocabulary) {
    const auto [low, high] = std::ranges::minmax(std::span(errors).subspan(first, vocabulary));
    worst = {std::max(worst.spread, high - low),
             std::max({worst.share, high / largest, -low / largest})};
  }
  return worst;
}

void ExpectAsPreciseAsWithoutTheOffset(const OffsetModel& copy, const char* family) {
  const Errors errors = ErrorsOf(copy.Save());
  const Errors usual = ErrorsOf(ModelFixture(family));
  EXPECT_LT(errors.spread, 2 * usual.spread) << family;
  EXPECT_LT(errors.share, 2 * usual.share) << family;
}

TEST(HeadRounding, AnOffsetOfAllRowsCostsNoPrecision) {
  ExpectAsPreciseAsWithoutTheOffset(OffsetModel::OfHead(), "gpt_neox");
  ExpectAsPreciseAsWithoutTheOffset(OffsetModel::OfTiedHead(), "gpt2");
}

TEST(HeadRounding, AnOffsetOfAllInputsCostsNoPrecision) {
  ExpectAsPreciseAsWithoutTheOffset(OffsetModel::OfHeadInputs(), "gpt2");
}

TEST(HeadRounding, AScanOfACorrectedHeadFindsWhatTheWholeHeadDoes) {
  for (const auto make :
       {OffsetModel::OfHead, OffsetModel::OfTiedHead, OffsetModel::OfHeadInputs}) {
    const OffsetModel copy = make();
    const auto tokens_of = [&](bool full_head) {
      const ModelOptions options{.weights = {*ParseFormat("int4+4")}, .full_head = full_head};
      const auto model = Load(copy.Save(), "cpu", options);
      std::vector<std::vector<int32_t>> tokens(30);
      for (int kind = 0; kind < std::ssize(tokens); ++kind)
        tokens[kind] = ContinueEveryKind(*model, 1, kind, false)[0];
      return tokens;
    };
    EXPECT_EQ(tokens_of(false), tokens_of(true));
  }
}

}  // namespace
}  // namespace bitsift::model
