// Precision for each run, and the ways of reading less of the head.

#include <cmath>
#include <numeric>

#include "kernels/quant/float_formats.h"
#include "server/model/heads/scan_policy.h"
#include "tests/kernels/device_data.h"
#include "tests/server/model/fixtures.h"

namespace bitsift {
namespace {

using ::testing::AnyOfArray;

class SelectiveTest : public testing::Test {
 protected:
  static std::unique_ptr<Model> LoadPlanes(ModelOptions options = {}, const char* device = "cpu") {
    options.weights.quantize = *ParseFormat("int4+4");
    return Load(ModelFixture("llama"), device, options);
  }

  // A sample after each of the first `count` tokens.
  std::vector<int32_t> Picks(Model& model, const SampleRequest& request, int count = 140,
                             bool always_scans = true) const {
    StepPlan plan{.runs = {{0, count}},
                  .tokens = {tokens.begin(), tokens.begin() + count},
                  .always_scans = always_scans};
    plan.pages.resize(CeilDiv(count, kPageTokens));
    std::iota(plan.pages.begin(), plan.pages.end(), 0);
    plan.sample_tokens.resize(count);
    std::iota(plan.sample_tokens.begin(), plan.sample_tokens.end(), 0);
    plan.samples.assign(count, request);
    model.Submit(plan);
    const std::span<const SampleResult> results = Require(model.Collect());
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
  const auto scans = [&](const SampleRequest& request, int samples = 1) {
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
  EXPECT_FALSE(scans({.settings = {.temperature = 0}, .want_logprob = true}));
}

TEST_F(SelectiveTest, AModelWhoseScansDoNotPayStopsScanning) {
  const auto model = LoadPlanes();
  const auto step_bytes = [&](const SampleRequest& request) {
    const int64_t before = model->decoded_bytes();
    Picks(*model, request, 1, false);
    return model->decoded_bytes() - before;
  };
  const auto scanned = [&] {
    std::vector<float> logits(model->limits().vocabulary);
    Require(model->ReadLogits(logits));
    return std::ranges::count(logits, -kInfinity) > 0;
  };
  EXPECT_LT(step_bytes({{.temperature = 0}}), step_bytes({.want_logprob = true}));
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
  ScanPolicy policy(1000);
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

TEST_F(SelectiveTest, AllowedTokensKeepTheirOddsAndShareAllTheProbability) {
  const auto model = LoadPlanes();
  const std::array allowed = {5, 200, 330};
  const auto probability = [&](int32_t token) {
    model->Submit({{{0, 1}}, {7}, {0}, {0}, {{.forced_token = token, .want_logprob = true}}});
    return std::exp(Require(model->Collect())[0].logprob);
  };
  const double total = probability(5) + probability(200) + probability(330);
  model->Submit({{{.length = 1, .allowed_tokens = allowed, .wants_alternatives = true}},
                 {7},
                 {0},
                 {0},
                 {{.want_logprob = true}}});
  Require(model->Collect());
  std::vector<int32_t> possible;
  for (const auto [token, logprob] : Alternatives(model->alternatives()[0])) {
    if (std::isinf(logprob)) continue;
    possible.push_back(token);
    EXPECT_NEAR(std::exp(logprob), probability(token) / total, 1e-5);
  }
  EXPECT_THAT(possible, testing::UnorderedElementsAreArray(allowed));
}

TEST_F(SelectiveTest, AScanHonoursAMaskAndABias) {
  const auto model = LoadPlanes();
  const auto pick = [&](const StepPlan::Run& run) {
    model->Submit({{run}, {7}, {0}, {0}, {{{.temperature = 0}}}});
    return Require(model->Collect())[0].token;
  };
  const int32_t best = pick({.length = 1});
  std::vector<uint32_t> mask(MaskWords(model->limits().vocabulary), ~0U);
  mask[best / 32] -= 1U << best % 32;
  const int32_t second = pick({.length = 1, .mask = mask});
  EXPECT_NE(second, best);
  EXPECT_EQ(pick({.length = 1, .biases = {{{best, -100}}}}), second);
  for (int32_t token = 0; token < 10; ++token) {
    EXPECT_EQ(pick({.length = 1, .biases = {{{token, 100}}}}), token);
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
}  // namespace bitsift
