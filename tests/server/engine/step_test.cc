// The step contract: its sizes, plans that are built without a scheduler, and their staging.
#include "server/model/run/step.h"

#include <set>
#include <utility>
#include <vector>

#include "kernels/random.h"
#include "server/eval/evaluate.h"
#include "server/model/run/decode_buckets.h"
#include "server/model/run/plan_builder.h"
#include "server/model/run/step_inputs.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

model::StepLimits LimitsOf(std::vector<model::StateSpec> groups, int contexts) {
  model::StepLimits limits = kFakeLimits;
  limits.tokens = 200;
  limits.groups = std::move(groups);
  return WithPages(limits, contexts * model::PagesForContext(limits.groups, limits.context));
}

// Stages plans in memory of the size that the limits ask for, which also stands for the device's.
class HostStager {
 public:
  explicit HostStager(const model::StepLimits& limits)
      : stager_(limits.groups, nullptr), memory_(model::MaxStepInputBytes(limits)) {}

  model::StepInputs Stage(const model::StepPlan& plan) {
    std::vector<int32_t> rows;
    return stager_.Stage(plan, {}, rows, memory_, memory_.data());
  }

 private:
  model::StepStager stager_;
  std::vector<std::byte> memory_;
};

TEST(StepSizes, ContextForPagesIsTheInverseOfPagesForContext) {
  const std::vector<model::StateSpec> groups = {{}, {40}, {100}};
  for (int pages = 0; pages < 90; ++pages) {
    const int context = model::ContextForPages(groups, pages, 1000);
    EXPECT_LE(model::PagesForContext(groups, context), pages);
    EXPECT_TRUE(context == 1000 || model::PagesForContext(groups, context + 1) > pages) << pages;
  }
  const std::vector<model::StateSpec> window = {{4096}};
  EXPECT_EQ(model::ContextForPages(window, model::PagesForContext(window, 8192), INT32_MAX),
            INT32_MAX);
}

TEST(StepSizes, HistoryCoversEveryContextThatThePoolHolds) {
  for (const std::vector<model::StateSpec>& groups :
       {std::vector<model::StateSpec>{{}}, {{}, {}, {1024}}, {{4096}}, {{1}, {1}}}) {
    const int64_t pages = 3 * model::PagesForContext(groups, 32768);
    EXPECT_THAT(model::HistoryPagesFor(groups, pages, 32768, 4),
                testing::AllOf(testing::Ge(3 * model::PagesFor(32768)),
                               testing::Le(8 * model::PagesFor(32768))));
  }
}

TEST(StepStager, EachBatchFindsItsGroupsPagesByPosition) {
  const model::StepLimits limits = LimitsOf({{20}, {}}, 2);
  model::PlanBuilder builder(limits);
  builder.AddRun(0, 100, Tokens(30));                    // reads pages 5 to 8 of the window
  builder.AddRun(1, 40, Tokens(1), Precision::kCoarse);  // 1 and 2, and is staged first
  const model::StepPlan plan = builder.TakePlan();
  HostStager stager(limits);
  const model::StepInputs inputs = stager.Stage(plan);

  const auto listed = [](const Batch& batch, int first_of_0, int first_of_1) {
    const int32_t* of_0 = batch.pages + batch.page_starts[1];
    const int32_t* of_1 = batch.pages + batch.page_starts[0];
    std::vector<int32_t> pages(of_0 + first_of_0, of_0 + 9);
    pages.insert(pages.end(), of_1 + first_of_1, of_1 + 3);
    return pages;
  };
  EXPECT_EQ(listed(inputs.batch, 0, 0), plan.history_pages);
  EXPECT_EQ(listed(inputs.BatchOf(0), 5, 1), plan.pages[0]);
  EXPECT_EQ(listed(inputs.BatchOf(1), 0, 0), plan.pages[1]);
}

TEST(StepStager, DecodeStepsOfOneBucketHaveTheSamePointers) {
  const model::StepLimits limits = LimitsOf({{}, {20}}, 4);
  const model::Steering plain;
  HostStager stager(limits);
  const auto pointers = [&](int sequences, int position) {
    model::PlanBuilder builder(limits);
    for (int i = 0; i < sequences; ++i) {
      builder.AddRun(i, position, Tokens(1));
      builder.AddSample(0, &plain);
    }
    model::StepPlan padded;
    model::PadToBucket(builder.TakePlan(), limits, padded);
    const model::StepInputs inputs = stager.Stage(padded);
    std::vector<const void*> all = {inputs.tokens, inputs.short_tokens, inputs.sample_tokens,
                                    inputs.sample_requests};
    for (const Batch& batch : {inputs.batch, inputs.BatchOf(0), inputs.BatchOf(1)}) {
      all.insert(all.end(), {batch.positions, batch.token_sequences, batch.run_starts,
                             batch.page_starts, batch.pages});
    }
    return all;
  };
  EXPECT_EQ(pointers(3, 0), pointers(4, 200));
}

TEST(DecodeBuckets, EveryVerifyingStepIsPaddedToOneThatIsCapturedAtLoad) {
  for (const int most_sequences : {1, 2, 5, 8, 40}) {
    model::StepLimits limits = WithPages(kFakeLimits, 256);
    limits.tokens = 100;
    limits.sequences = most_sequences;
    limits.asynchronous = true;
    limits.drafts = model::kMostVerifiedTokens;
    std::set<model::Bucket> captured;
    for (const model::Bucket step : model::VerifyingSteps(limits))
      captured.insert(model::BucketOf(step, limits));
    const model::Steering biased = {.biases = std::vector<LogitBias>(limits.vocabulary)};
    int graphs = 0;
    for (uint64_t seed = 0; seed < 300; ++seed) {
      model::PlanBuilder builder(limits);
      for (int run = 0; run <= static_cast<int>(seed % most_sequences); ++run) {
        const int length =
            (run == 0 ? 2 : 1) + static_cast<int>(RandomBits(seed, run) % (1 + seed % 7));
        builder.AddRun(run, 0, Tokens(length));
        builder.AddSample(length - 1, &biased);
      }
      const model::StepPlan plan = builder.TakePlan();
      if (!model::CanBeGraph(plan, limits)) continue;
      ++graphs;
      model::StepPlan padded;
      model::PadToBucket(plan, limits, padded);
      Batch batch = HostStager(limits).Stage(padded).batch;
      EXPECT_TRUE(captured.contains({batch.sequences, batch.tokens}));
      EXPECT_LE(batch.sequences, model::MostPaddedSequences(limits));
      EXPECT_LE(padded.runs.size() - plan.runs.size(), model::kMostPaddingSequences);
      EXPECT_EQ(padded.samples.size(), padded.tokens.size());
      const int longest = batch.longest_run;
      model::WidenToBucket(limits, batch);
      EXPECT_LE(longest, batch.longest_run);
    }
    EXPECT_GT(graphs, 100);
  }
}

TEST(StepStager, TheLargestStepsFit) {
  const model::StepLimits limits = LimitsOf({{}, {20}}, 8);
  const model::Steering steering = {.allowed_tokens = Tokens(limits.vocabulary),
                                    .biases = std::vector<LogitBias>(limits.vocabulary)};
  const std::vector<uint32_t> mask(MaskWords(limits.vocabulary));
  for (const model::TokenFilter filter : {model::TokenFilter{}, {.mask = mask}}) {
    const int length = limits.tokens / limits.sequences;
    model::PlanBuilder builder(limits);
    for (int i = 0; i < limits.sequences; ++i) {
      builder.AddRun(i, limits.context - length, Tokens(length));
      for (int j = 0; j < length; ++j)
        builder.AddSample(j, &steering, j + 1 < length ? 1 : kNoToken, filter);
    }
    HostStager stager(limits);
    EXPECT_GT(stager.Stage(builder.TakePlan()).bytes, 0.75 * model::MaxStepInputBytes(limits));
  }
}

TEST(Evaluate, WindowsInTheSmallestPoolGiveTheSameScores) {
  const Tokens tokens = RandomTokens(1, 2 * kFakeLimits.context);
  const auto perplexity = [&](std::vector<model::StateSpec> groups) {
    FakeModel model(LimitsOf(std::move(groups), 1));
    return eval::Evaluate(model, nullptr, tokens, {}).value().perplexity;
  };
  const double expected = perplexity({{}});
  EXPECT_EQ(perplexity({{}, {20}, {20}}), expected);
  EXPECT_EQ(perplexity({{33}}), expected);
}

}  // namespace
}  // namespace bitsift::engine
