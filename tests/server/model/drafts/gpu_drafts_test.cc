#include "kernels/devices.h"
#include "tests/kernels/cuda/gpu_fixture.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/drafts/guesses.h"

namespace bitsift::model {
namespace {

class GpuDrafterTest : public GpuFixture {
 protected:
  static std::unique_ptr<Model> LoadChecked(const std::filesystem::path& path,
                                            ModelOptions options) {
    options.context = 24;
    options.max_batch = 1;
    options.step_tokens = 4;
    auto model = Require(LoadModel(path, Require(OpenDevice("cuda", 1)).backend, options));
    EXPECT_THAT(model->info().notes, testing::Each(testing::Not(testing::HasSubstr("self-check"))));
    const ModelInfo& drafter = DrafterOf(*model).info();
    EXPECT_TRUE(drafter.self_check_time.has_value());
    // With and without the LM head, for runs of one to four tokens.
    EXPECT_EQ(drafter.graphs, 8);
    EXPECT_GE(model->info().graphs, 2 * drafter.graphs);
    return model;
  }
};

// One of each kind of layer. The files' formats are the host's concern.
TEST_F(GpuDrafterTest, FirstAndSecondGuessesAreThoseOfTransformers) {
  for (const char* name : {"qwen3_5_moe_text", "glm4_moe", "deepseek_v3_fp8"})
    EXPECT_TRUE(ScoresEveryToken(GuessingTrial(name, "cuda", kGpuTolerance))) << name;
}

TEST_F(GpuDrafterTest, HiddenStatesFollowTheirTokensThroughPaddedGraphs) {
  const Expected expected = ExpectedGuessesOf("qwen3_5");
  const auto model =
      Load(MtpFixture("qwen3_5"), "cuda", {.max_batch = 4, .speculation = Speculation::kMtp});
  EXPECT_THAT(ScoreGuesses(*model, expected.tokens, /*others=*/2),
              testing::Pointwise(testing::FloatNear(kGpuTolerance.each), expected.logprobs));
}

TEST_F(GpuDrafterTest, AnMtpHeadPassesTheSelfCheck) {
  LoadChecked(MtpFixture("qwen3_5"), {.speculation = Speculation::kAuto});
  LoadChecked(MtpFixture("glm4_moe_lite"),
              {.weights = {*ParseFormat("int4")}, .speculation = Speculation::kAuto});
}

TEST_F(GpuDrafterTest, ADraftModelPassesTheSelfCheckAndScoresAsTransformersDoes) {
  const auto model =
      LoadChecked(ModelFixture("llama"),
                  {.speculation = Speculation::kAuto, .draft = DraftModel{ModelFixture("lfm2")}});
  const Expected expected = Shortened(ExpectedOf("lfm2"), 11);
  const Steering scored = {.wants_logprob = true};
  PlanBuilder builder(DrafterOf(*model).limits());
  int end = 0;
  for (const int length : {4, 1, 3, 2}) {
    builder.AddRun(0, end, std::span(expected.tokens).subspan(end, length));
    end += length;
    builder.AddSample(length - 1, &scored, expected.tokens[end]);
    EXPECT_NEAR(RunStep(DrafterOf(*model), builder).at(0).logprob, expected.logprobs[end - 1],
                kGpuTolerance.each);
  }
}

}  // namespace
}  // namespace bitsift::model
