// A large part that all rows of a head share, or all its inputs, must not cost it precision.

#include <numeric>

#include "tests/kernels/device_data.h"
#include "tests/server/model/offset_heads.h"

namespace bitsift {
namespace {

// Logits, since a repetition penalty and a cap would notice an offset that the softmax does not.
std::vector<float> LogitsOf(const std::filesystem::path& folder, const char* head_format) {
  constexpr int kTokens = kPageTokens;
  const ModelOptions options{.weights = {*ParseFormat("f32"), *ParseFormat(head_format)}};
  const auto model = Load(folder, "reference", options);
  StepPlan plan{.runs = {{0, kTokens}}, .pages = {0}};
  for (int i = 0; i < kTokens; ++i) {
    plan.tokens.push_back(7 * i + 3);
    plan.sample_tokens.push_back(i);
    plan.samples.push_back({.want_logprob = true});
  }
  model->Submit(plan);
  Require(model->Collect());
  std::vector<float> logits(int64_t{kTokens} * model->limits().vocabulary);
  Require(model->ReadLogits(logits));
  return logits;
}

float LargestLogitError(const std::filesystem::path& folder) {
  const auto distance = [](float a, float b) { return std::abs(a - b); };
  const std::vector<float> exact = LogitsOf(folder, "f32");
  return std::transform_reduce(exact.begin(), exact.end(), LogitsOf(folder, "int4+4").begin(), 0.0F,
                               std::ranges::max, distance);
}

TEST(HeadRounding, AnOffsetOfAllRowsCostsNoPrecision) {
  EXPECT_LT(LargestLogitError(OffsetModel::OfHead().Save()),
            2 * LargestLogitError(ModelFixture("gpt_neox")));
  EXPECT_LT(LargestLogitError(OffsetModel::OfTiedHead().Save()),
            2 * LargestLogitError(ModelFixture("gpt2")));
}

TEST(HeadRounding, AnOffsetOfAllInputsCostsNoPrecision) {
  EXPECT_LT(LargestLogitError(OffsetModel::OfHeadInputs().Save()),
            2 * LargestLogitError(ModelFixture("gpt2")));
}

TEST(HeadRounding, AScanOfACorrectedHeadFindsWhatTheWholeHeadDoes) {
  for (const auto make :
       {OffsetModel::OfHead, OffsetModel::OfTiedHead, OffsetModel::OfHeadInputs}) {
    const OffsetModel copy = make();
    const auto tokens_of = [&](bool full_head) {
      const ModelOptions options{.weights = {*ParseFormat("int4+4")}, .full_head = full_head};
      const auto model = Load(copy.Save(), "cpu", options);
      std::vector<std::vector<int32_t>> tokens;
      for (int kind = 0; kind < 30; ++kind)
        tokens.push_back(ContinueEveryKind(*model, 1, kind, false)[0]);
      return tokens;
    };
    EXPECT_EQ(tokens_of(false), tokens_of(true));
  }
}

}  // namespace
}  // namespace bitsift
