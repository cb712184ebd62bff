#include <cmath>
#include <set>

#include "tests/server/model/every_token.h"
#include "tests/server/model/quantized_fixtures.h"

namespace bitsift::model {
namespace {

using ::testing::FloatNear;
using ::testing::Pointwise;

class ForwardTest : public testing::TestWithParam<const char*> {
 protected:
  const std::filesystem::path folder = ModelFixture(GetParam());
  const Expected expected = ExpectedOf(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Families, ForwardTest, testing::ValuesIn(kFixtureFamilies),
                         [](const auto& info) { return info.param; });

// For every family.
class ExactTest : public ForwardTest {};

INSTANTIATE_TEST_SUITE_P(Families, ExactTest, testing::ValuesIn(kFixtureFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(OtherFamilies, ExactTest, testing::ValuesIn(kOtherDenseFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Mixtures, ExactTest, testing::ValuesIn(kMixtureFamilies),
                         [](const auto& info) { return info.param; });

INSTANTIATE_TEST_SUITE_P(Hybrids, ExactTest, testing::ValuesIn(kHybridFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Latents, ExactTest, testing::ValuesIn(kLatentFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Recent, ExactTest, testing::ValuesIn(kRecentFamilies),
                         [](const auto& info) { return info.param; });

// The longest chunk has more samples than the logits have rows.
TEST_P(ExactTest, ScoresAsTransformersDoes) {
  for (const char* device : {"reference", "cpu"}) {
    const auto model = Load(folder, device, {.kv_type = KvType::kF32});
    ASSERT_LT(model->logit_rows(), 149);
    for (const int chunk : {1, 37, 149}) {
      EXPECT_THAT(Score(*model, expected.tokens, chunk),
                  Pointwise(FloatNear(1e-4), expected.logprobs))
          << device << ", chunks of " << chunk;
    }
  }
}

TEST_P(ExactTest, DecodesAfterAPromptInChunksAsTransformersDoes) {
  const auto model = Load(folder, "cpu", {.kv_type = KvType::kF32});
  EXPECT_THAT(ScoreDecoding(*model, expected.tokens, kDecodeSteps),
              Pointwise(FloatNear(1e-4), expected.logprobs));
}

// Layers then differ in their pages, and some read the smoothed keys of others.
TEST_P(ExactTest, AnEightBitCacheStaysNearAtEveryToken) {
  Trial trial{folder, expected, "cpu", kCpuTolerance};
  trial.kv_type = KvType::kInt8;
  EXPECT_TRUE(ScoresEveryToken(trial));
}

TEST_P(ForwardTest, LosesLessWithMoreBits) {
  const auto loss = [&](const char* format) {
    const auto model = Load(folder, "reference", {.weights = {*ParseFormat(format)}});
    return MeanDifference(Score(*model, expected.tokens, 149), expected.logprobs);
  };
  // Over a group of normal weights, rounding to these loses about 0.5%, 2.5% and 8%.
  const double int8 = loss("int8");
  EXPECT_LT(loss("f32"), int8 / 4);
  EXPECT_LT(int8, 0.04);
  EXPECT_LT(int8, loss("fp8") / 2);
  EXPECT_LT(loss("fp8"), loss("int4") / 2);
}

constexpr std::array kSomeFormats = {"int8", "int4", "int4g16", "int3", "nf4", "fp6", "fp8"};

TEST_P(ExactTest, TheCpuFollowsTheReferenceOnQuantizedWeightsAtEveryToken) {
  for (const char* format : kSomeFormats) {
    EXPECT_TRUE(ScoresEveryToken(
        {folder, {expected.tokens}, "cpu", {.each = kCpuTolerance.each}, {*ParseFormat(format)}}))
        << format;
  }
}

class CpuImportTest : public testing::TestWithParam<const char*> {};

INSTANTIATE_TEST_SUITE_P(Formats, CpuImportTest, testing::ValuesIn(kQuantizedFixtures),
                         [](const auto& info) { return info.param; });

TEST_P(CpuImportTest, ScoresEveryTokenAsTheDecodedWeightsDo) {
  const std::string name = Quantized(GetParam());
  EXPECT_TRUE(ScoresEveryToken({ModelFixture(name), ExpectedOf(name), "cpu", kCpuTolerance}));
  EXPECT_TRUE(DecodesAsItScoresAPrompt(ModelFixture(name), ExpectedOf(name).tokens));
}

TEST(EveryTokenTest, CatchesAWrongPositionInDecodeSteps) {
  for (const char* family : {"llama", "qwen2", "qwen3", "gemma2", "gpt_neox", "mixtral"}) {
    Trial trial{ModelFixture(family), ExpectedOf(family), "cpu", kCpuTolerance};
    trial.plants_wrong_position = true;
    EXPECT_THAT(ScoresEveryToken(trial).message(), testing::StartsWith("a decode step")) << family;
  }
}

TEST_P(ExactTest, TheCpusScoresDoNotDependOnTheChunks) {
  const auto model = Load(folder, "cpu", {.weights = {*ParseFormat("int4")}});
  EXPECT_EQ(Score(*model, expected.tokens, 1), Score(*model, expected.tokens, 149));
}

TEST_P(ForwardTest, AStepCanFollowATokenThatTheHostHasNotSeen) {
  const auto model = Load(folder, "cpu");
  const std::vector<int32_t> reply = Continue(*model, expected.tokens, 20, false);
  EXPECT_GT(std::set(reply.begin(), reply.end()).size(), 10);
  EXPECT_EQ(Continue(*model, expected.tokens, 20, true), reply);
}

// The cache is filled by a step with no sample, which skips the end of the last layer.
TEST_P(ForwardTest, ReadsOutTheLogitsOfTheLastStep) {
  const auto model = Load(folder, "cpu", {.kv_type = KvType::kF32});
  Continue(*model, {expected.tokens.begin(), expected.tokens.end() - 1}, 1, false);
  std::vector<float> logits(model->limits().vocabulary);
  ASSERT_OK(model->ReadLogits(logits));
  // The penalty touches only tokens of the prompt, and the CPU applies it to a copy.
  double total = 0;
  for (const float logit : logits) total += std::exp(logit);
  EXPECT_NEAR(logits[expected.tokens.back()] - std::log(total), expected.logprobs.back(), 1e-4);
}

// Its last two layers keep no state. With a sample after each token, all tokens pass through them.
TEST(Narrowing, GivesTheSampledTokensTheSameScores) {
  const Expected expected = ExpectedOf("gemma4_text");
  const auto model = Load(ModelFixture("gemma4_text"), "cpu", {.kv_type = KvType::kF32});
  EXPECT_THAT(ScoreEnds(*model, expected.tokens, {5, 70, 1}),
              Pointwise(FloatNear(1e-4),
                        {expected.logprobs[4], expected.logprobs[69], expected.logprobs[0]}));
}

// Mixtures of precisions, scans and allowed tokens, under a cap on the logits.
TEST(Capping, LeavesMaskedTokensOutAndTheSelectiveHeadRight) {
  ModelOptions options{.weights = {*ParseFormat("int4+4")}};
  const auto selective = Load(ModelFixture("gemma2"), "cpu", options);
  ASSERT_TRUE(selective->info().selective_head);
  const auto replies = ContinueEveryKind(*selective, 32, 0, false);
  for (const int allowing : {0, 1, 8, 9, 16, 17, 24, 25}) {
    EXPECT_THAT(replies[allowing], testing::Each(testing::AnyOfArray(kSomeTokens))) << allowing;
  }
  options.full_head = true;
  EXPECT_EQ(ContinueEveryKind(*Load(ModelFixture("gemma2"), "cpu", options), 32, 0, false),
            replies);
}

}  // namespace
}  // namespace bitsift::model
