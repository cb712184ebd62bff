// Precision for each run, and the ways of reading less of the head.

#include <cmath>

#include "kernels/quant/float_formats.h"
#include "server/model/heads/scan_policy.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/fixtures.h"

namespace bitsift::model {
namespace {

using ::testing::AnyOfArray;

class SelectiveTest : public testing::Test {
 protected:
  static std::unique_ptr<Model> LoadPlanes(ModelOptions options = {}, const char* device = "cpu") {
    options.weights.quantize = *ParseFormat("int4+4");
    return Load(ModelFixture("llama"), device, options);
  }

  // A sample after each of the first `count` tokens.
  std::vector<int32_t> Picks(Model& model, const Steering& request, int count = 140,
                             bool always_scans = true) const {
    PlanBuilder builder(model.limits());
    builder.AddRun(0, 0, std::span(tokens).first(count));
    for (int i = 0; i < count; ++i) builder.AddSample(i, &request);
    StepPlan plan = builder.TakePlan();
    plan.always_scans = always_scans;
    model.Submit(plan);
    const std::span<const SampleResult> results = Require(model.Collect())[0].samples;
    std::vector<int32_t> picks;
    for (const SampleResult& result : results) picks.push_back(result.token);
    return picks;
  }

  const std::vector<int32_t> tokens = ExpectedOf("llama").tokens;
};

TEST_F(SelectiveTest, TheTwoPrecisionsLoseAboutWhatInt8AndInt4Do) {
  const auto loss = [&](Model& model, Precision precision) {
    return MeanDifference(Score(model, tokens, 149, precision), ExpectedOf("llama").logprobs);
  };
  const auto plain = [&](const char* format) {
    const ModelOptions options{.weights = {*ParseFormat(format), *ParseFormat(format)}};
    return loss(*Load(ModelFixture("llama"), "reference", options), Precision::kFull);
  };
  const auto model = LoadPlanes({}, "reference");
  EXPECT_NEAR(loss(*model, Precision::kFull) / plain("int8"), 1, 0.5);
  EXPECT_NEAR(loss(*model, Precision::kCoarse) / plain("int4"), 1, 0.5);
}

TEST_F(SelectiveTest, AScanFindsWhatTheWholeHeadDoes) {
  const auto selective = LoadPlanes();
  const auto whole = LoadPlanes({.full_head = true});
  EXPECT_TRUE(selective->info().selective_head);
  EXPECT_FALSE(whole->info().selective_head);
  for (const SamplingSettings settings :
       {SamplingSettings{.temperature = 0}, {.top_k = 20, .top_p = 0.9F, .seed = 3}}) {
    EXPECT_EQ(Picks(*selective, {settings}), Picks(*whole, {settings}));
  }
}

TEST_F(SelectiveTest, OnlyAFewGreedyAndTopKSamplesWithNoLogprobsOrPenaltiesScan) {
  // A scan leaves some logits at minus infinity. The reference rescores single rows.
  const auto scans = [&](const Steering& request, int samples = 1) {
    const auto model = LoadPlanes({}, "reference");
    Picks(*model, request, samples, false);
    std::vector<float> logits(model->limits().vocabulary);
    Require(model->ReadLogits(logits));
    return !std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); });
  };
  EXPECT_TRUE(scans({{.temperature = 0}}));
  EXPECT_TRUE(scans({{.top_k = 20}}, kMostScannedSamples));
  EXPECT_FALSE(scans({{.temperature = 0}}, kMostScannedSamples + 1));
  EXPECT_FALSE(scans({{.top_k = 21}}));
  EXPECT_FALSE(scans({{.top_p = 0.5F}}));
  EXPECT_FALSE(scans({{.presence_penalty = 1, .temperature = 0}}));
  EXPECT_FALSE(scans({.settings = {.temperature = 0}, .wants_logprob = true}));
}

TEST_F(SelectiveTest, AModelWhoseScansDoNotPayStopsScanning) {
  const auto model = LoadPlanes();
  const auto step_bytes = [&](const Steering& request) {
    const int64_t before = model->decoded_bytes();
    Picks(*model, request, 1, false);
    return model->decoded_bytes() - before;
  };
  const auto scanned = [&] {
    std::vector<float> logits(model->limits().vocabulary);
    Require(model->ReadLogits(logits));
    return std::ranges::count(logits, -kInfinity) > 0;
  };
  EXPECT_LT(step_bytes({{.temperature = 0}}), step_bytes({.wants_logprob = true}));
  // Even a greedy sample rescores four panels of eight rows or more.
  int scans = 0;
  for (int step = 0; step < 40; ++step) {
    Picks(*model, {{.temperature = 0}}, kMostScannedSamples, false);
    scans += scanned() ? 1 : 0;
  }
  EXPECT_GT(scans, 0);
  EXPECT_LT(scans, 30);
}

TEST(ScanPolicy, FollowsWhatEachKindOfScanHasCostAndTriesAgain) {
  ScanPolicy policy(1000, 0.53);
  const auto count_scans = [&](Scan scan, int rows_read, int steps) {
    int scans = 0;
    for (int step = 0; step < steps; ++step) {
      if (!policy.ShouldScan(scan)) continue;
      policy.Record(scan, rows_read);
      ++scans;
    }
    return scans;
  };
  EXPECT_THAT(count_scans({1, true}, 1000, 2000), testing::AllOf(testing::Gt(10), testing::Lt(30)));
  EXPECT_EQ(count_scans({1, false}, 100, 2000), 2000);
  EXPECT_LT(count_scans({4, false}, 400, 2000), 20);
  count_scans({1, true}, 10, 3000);
  EXPECT_EQ(count_scans({1, true}, 10, 100), 100);
}

TEST(ScanPolicy, AllowsMoreRescoringWhereTheScanSavesMore) {
  const auto scans_after_rescoring_two_fifths = [](double scanned_share) {
    ScanPolicy policy(1000, scanned_share);
    for (int step = 0; step < 100; ++step) policy.Record({1}, 400);
    return policy.ShouldScan({1});
  };
  EXPECT_TRUE(scans_after_rescoring_two_fifths(4.5 / 16));
  EXPECT_FALSE(scans_after_rescoring_two_fifths(4.5 / 8.5));
}

TEST_F(SelectiveTest, AllowedTokensKeepTheirOddsAndShareAllTheProbability) {
  const auto model = LoadPlanes();
  const std::vector<int32_t> allowed = {5, 200, 330};
  const auto probability = [&](int32_t token) {
    return std::exp(SampleOnce(*model, {.wants_logprob = true}, token).logprob);
  };
  const double total = probability(5) + probability(200) + probability(330);
  const Steering steering = {
      .wants_logprob = true, .wants_alternatives = true, .allowed_tokens = allowed};
  PlanBuilder builder(model->limits());
  builder.AddRun(0, 0, std::array{7});
  builder.AddSample(0, &steering);
  model->Submit(builder.TakePlan());
  const Alternatives alternatives = Require(model->Collect())[0].alternatives[0];
  std::vector<int32_t> possible;
  for (const auto [token, logprob] : alternatives) {
    if (std::isinf(logprob)) continue;
    possible.push_back(token);
    EXPECT_NEAR(std::exp(logprob), probability(token) / total, 1e-5);
  }
  EXPECT_THAT(possible, testing::UnorderedElementsAreArray(allowed));
}

TEST_F(SelectiveTest, AScanHonoursAMaskAndABias) {
  const auto model = LoadPlanes();
  const auto pick = [&](const std::vector<LogitBias>& biases, TokenFilter filter = {}) {
    return SampleOnce(*model, {.settings = {.temperature = 0}, .biases = biases}, kNoToken, filter)
        .token;
  };
  const int32_t best = pick({});
  std::vector<uint32_t> mask(MaskWords(model->limits().vocabulary), ~0U);
  mask[best / 32] -= 1U << best % 32;
  const int32_t second = pick({}, {.mask = mask});
  EXPECT_NE(second, best);
  EXPECT_EQ(pick({LogitBias{best, -100}}), second);
  for (int32_t token = 0; token < 10; ++token) {
    EXPECT_EQ(pick({LogitBias{token, 100}}), token);
  }
}

TEST_F(SelectiveTest, EveryKindOfSampleSharesAStepAndGetsWhatItWouldAlone) {
  const auto model = LoadPlanes();
  // More than a slice of logits.
  const auto large = LoadPlanes({.max_batch = 150});
  const std::vector<std::vector<int32_t>> together = ContinueEveryKind(*large, 150, 0, true);
  for (int sequence = 0; sequence < 150; ++sequence) {
    ASSERT_EQ(together[sequence], ContinueEveryKind(*model, 1, sequence, false)[0]) << sequence;
  }
  EXPECT_THAT(together[0], testing::Each(AnyOfArray(kSomeTokens)));
}

}  // namespace
}  // namespace bitsift::model
