#include <cstdlib>

#include "kernels/devices.h"
#include "tests/server/model/fixtures.h"

namespace bitsift {
namespace {

class GpuModelTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    const absl::Status gpu = OpenDevice("cuda", 1).status();
    if (!gpu.ok() && std::getenv("BITSIFT_REQUIRE_GPU") == nullptr) GTEST_SKIP() << gpu;
    ASSERT_OK(gpu);
  }

  const std::filesystem::path folder = ModelFixture(GetParam());
  const Expected expected = ExpectedOf(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Families, GpuModelTest, testing::ValuesIn(kFixtureFamilies),
                         [](const auto& info) { return info.param; });

// The GPU multiplies in 16 bits, and bf16 keeps only 8 of a value's.
constexpr double kMeanError = 0.02;

class GpuFamilyTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuFamilyTest, testing::ValuesIn(kOtherDenseFamilies),
                         [](const auto& info) { return info.param; });

// Two chunks and a single step, of which the last two start past a page that a window leaves out.
TEST_P(GpuFamilyTest, ScoresAsTransformersDoes) {
  const std::vector tokens(expected.tokens.begin(), expected.tokens.begin() + 78);
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  EXPECT_LT(MeanDifference(Score(*model, tokens, 38), expected.logprobs), kMeanError);
}

class GpuMixtureTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuMixtureTest, testing::ValuesIn(kMixtureFamilies),
                         [](const auto& info) { return info.param; });

TEST_P(GpuMixtureTest, ScoresAsTransformersDoes) {
  const std::vector tokens(expected.tokens.begin(), expected.tokens.begin() + 41);
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  EXPECT_LT(MeanDifference(Score(*model, tokens, 34), expected.logprobs), kMeanError);
}

// The prompt needs more experts at once than there are slots.
TEST_P(GpuMixtureTest, GivesTheSameTokensWithAQuarterOfItsExpertsCached) {
  ModelOptions options{.weights = {*ParseFormat("int4")}, .max_batch = 2};
  const auto resident = Load(folder, "cuda", options);
  options.expert_cache_bytes = 1 << 17;
  const int experts = Load(folder, "cuda", options)->info().cached_experts;
  ASSERT_EQ(experts, resident->info().experts);
  // The device pads these tiny experts, so their true size is found by halving.
  std::unique_ptr<Model> cached;
  do {
    options.expert_cache_bytes /= 2;
    cached = Load(folder, "cuda", options);
  } while (4 * cached->info().cached_experts > experts);
  const std::vector prompt(expected.tokens.begin(), expected.tokens.begin() + 14);
  EXPECT_EQ(Continue(*cached, prompt, 4, true), Continue(*resident, prompt, 4, true));
}

class GpuSelectiveTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuSelectiveTest, testing::Values("mixtral"),
                         [](const auto& info) { return info.param; });

TEST_P(GpuSelectiveTest, EveryKindOfSampleSharesAStepAndFollowsTheReference) {
  const ModelOptions options{.weights = {*ParseFormat("int4+4")}, .max_batch = 8};
  EXPECT_EQ(ContinueEveryKind(*Load(folder, "cuda", options), 8, 0, true),
            ContinueEveryKind(*Load(folder, "reference", options), 8, 0, false));
}

TEST_P(GpuSelectiveTest, AGreedySampleIsTheLikeliestOfItsAlternatives) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  const SampleRequest greedy = {.settings = {.temperature = 0}, .want_logprob = true};
  const StepPlan::Run run = {.length = 1, .wants_alternatives = true};
  model->Submit({{run, run}, {7, 9}, {0, 1}, {0, 1}, {greedy, greedy}});
  ASSERT_OK_AND_ASSIGN(const std::span<const SampleResult> samples, model->Collect());
  for (const int i : {0, 1}) {
    const TokenLogprob best =
        std::ranges::max(model->alternatives()[i], {}, &TokenLogprob::logprob);
    EXPECT_EQ(best.token, samples[i].token);
    EXPECT_NEAR(best.logprob, samples[i].logprob, 1e-5);
  }
}

TEST_P(GpuModelTest, ScoresAsTransformersDoes) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  EXPECT_LT(MeanDifference(Score(*model, expected.tokens, 100), expected.logprobs), kMeanError);
}

// The first chunk is a large batch, and the second a small one.
TEST_P(GpuModelTest, FollowsTheReferenceOnQuantizedWeights) {
  const ModelOptions options{.weights = {*ParseFormat("int4")}, .max_batch = 2};
  EXPECT_LT(MeanDifference(Score(*Load(folder, "cuda", options), expected.tokens, 140),
                           Score(*Load(folder, "reference", options), expected.tokens, 140)),
            kMeanError);
}

TEST_P(GpuModelTest, AStepCanFollowATokenThatTheHostHasNotSeen) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  const std::vector prompt(expected.tokens.begin(), expected.tokens.begin() + 14);
  EXPECT_EQ(Continue(*model, prompt, 5, true), Continue(*model, prompt, 5, false));
}

}  // namespace
}  // namespace bitsift
