#include <cstdlib>

#include "kernels/devices.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/every_token.h"
#include "tests/server/model/model_copy.h"
#include "tests/server/model/offset_heads.h"

namespace bitsift::model {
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

class GpuFamilyTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuFamilyTest, testing::ValuesIn(kFixtureFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(OtherFamilies, GpuFamilyTest, testing::ValuesIn(kOtherDenseFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Mixtures, GpuFamilyTest, testing::ValuesIn(kMixtureFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Hybrids, GpuFamilyTest, testing::ValuesIn(kHybridFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Latents, GpuFamilyTest, testing::ValuesIn(kLatentFamilies),
                         [](const auto& info) { return info.param; });
INSTANTIATE_TEST_SUITE_P(Recent, GpuFamilyTest, testing::ValuesIn(kRecentFamilies),
                         [](const auto& info) { return info.param; });

// The decode steps start past a page that a window leaves out, and end past any original context.
TEST_P(GpuFamilyTest, ScoresEveryTokenAsTransformersDoes) {
  EXPECT_TRUE(ScoresEveryToken({folder, Shortened(expected, 78), "cuda", kGpuTolerance}));
}

// A wrong refusal would keep a sound GPU from serving.
TEST_P(GpuFamilyTest, PassesItsSelfCheckWithEveryFastPath) {
  const auto model = Require(
      LoadModel(folder, Require(OpenDevice("cuda", 1)).backend, {.context = 24, .max_batch = 1}));
  EXPECT_THAT(model->info().notes,
              testing::Not(testing::Contains(testing::HasSubstr("self-check"))));
  EXPECT_GT(model->info().graphs, 0);
}

class GpuSharedKvTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuSharedKvTest, testing::Values("gemma4_text"),
                         [](const auto& info) { return info.param; });

TEST_P(GpuSharedKvTest, OnlyTheSampledTokensNeedTheLastLayers) {
  const std::vector<float>& right = expected.logprobs;
  EXPECT_THAT(
      ScoreEnds(*Load(folder, "cuda", {.max_batch = 3}), expected.tokens, {5, 70, 1}),
      testing::Pointwise(testing::FloatNear(kGpuTolerance.each), {right[4], right[69], right[0]}));
}

class GpuMixtureTest : public GpuModelTest {};

INSTANTIATE_TEST_SUITE_P(Families, GpuMixtureTest, testing::ValuesIn(kMixtureFamilies),
                         [](const auto& info) { return info.param; });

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
  const Steering greedy = {
      .settings = {.temperature = 0}, .wants_logprob = true, .wants_alternatives = true};
  PlanBuilder builder(model->limits());
  for (const int32_t token : {7, 9}) {
    builder.AddRun(token, 0, std::array{token});
    builder.AddSample(0, &greedy);
  }
  model->Submit(builder.TakePlan());
  ASSERT_OK_AND_ASSIGN(const std::span<const RunResult> runs, model->Collect());
  ASSERT_EQ(runs.size(), 2);
  for (const RunResult& run : runs) {
    const TokenLogprob best = std::ranges::max(run.alternatives[0], {}, &TokenLogprob::logprob);
    EXPECT_EQ(best.token, run.samples[0].token);
    EXPECT_NEAR(best.logprob, run.samples[0].logprob, 1e-5);
  }
}

TEST_P(GpuSelectiveTest, ACentredAndCorrectedHeadPassesTheSelfCheckAndFollowsTheReference) {
  const ModelOptions options{
      .weights = {*ParseFormat("int4+4")}, .kv_type = KvType::kInt8, .context = 24, .max_batch = 1};
  const OffsetModel copy = OffsetModel::OfTiedHead();
  const auto gpu = Require(LoadModel(copy.Save(), Require(OpenDevice("cuda", 1)).backend, options));
  EXPECT_THAT(gpu->info().notes, testing::Each(testing::Not(testing::HasSubstr("self-check"))));
  EXPECT_TRUE(ScoresEveryToken(
      {copy.Save(), {Shortened(expected, 40).tokens}, "cuda", kGpuTolerance, options.weights}));
}

TEST_P(GpuSelectiveTest, AHeadWithACopyPassesTheSelfCheckAndPicksWhatTheWholeHeadDoes) {
  ModelCopy shape(ModelFixture("llama"));
  shape.config.merge_patch(
      {{"vocab_size", 4099}, {"tie_word_embeddings", false}, {"num_hidden_layers", 1}});
  const ModelOptions options{.weights = {.random = true}, .context = 16, .max_batch = 1};
  const auto gpu =
      Require(LoadModel(shape.Save(), Require(OpenDevice("cuda", 1)).backend, options));
  ASSERT_TRUE(gpu->info().selective_head);
  EXPECT_THAT(gpu->info().notes, testing::Each(testing::Not(testing::HasSubstr("self-check"))));
  for (const SamplingSettings settings :
       {SamplingSettings{.temperature = 0}, {.top_k = 20, .seed = 3}}) {
    EXPECT_EQ(SampleOnce(*gpu, {settings}).token,
              SampleOnce(*gpu, {.settings = settings, .wants_logprob = true}).token);
  }
}

TEST_P(GpuSelectiveTest, AWrongPositionInDecodeStepsIsCaught) {
  for (const char* family : {"llama", GetParam()}) {
    Trial trial{ModelFixture(family), Shortened(ExpectedOf(family), 78), "cuda", kGpuTolerance};
    trial.plants_wrong_position = true;
    EXPECT_THAT(ScoresEveryToken(trial).message(), testing::StartsWith("a decode step")) << family;
  }
}

// The second chunk of the prompt attends to the first one's pages.
TEST_P(GpuModelTest, ScoresAPromptInChunksAsTransformersDoes) {
  EXPECT_THAT(Score(*Load(folder, "cuda", {.max_batch = 2}), expected.tokens, 100),
              testing::Pointwise(testing::FloatNear(kGpuTolerance.each), expected.logprobs));
}

TEST_P(GpuModelTest, FollowsTheReferenceOnQuantizedWeightsAtEveryToken) {
  EXPECT_TRUE(
      ScoresEveryToken({folder, {expected.tokens}, "cuda", kGpuTolerance, {*ParseFormat("int4")}}));
}

TEST_P(GpuModelTest, AStepCanFollowATokenThatTheHostHasNotSeen) {
  const auto model = Load(folder, "cuda", {.max_batch = 2});
  const std::vector prompt(expected.tokens.begin(), expected.tokens.begin() + 14);
  EXPECT_EQ(Continue(*model, prompt, 5, true), Continue(*model, prompt, 5, false));
}

}  // namespace
}  // namespace bitsift::model
