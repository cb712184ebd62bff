// Speculation in the scheduler. The rig checks every reply against the model run a token at a time,
// and the fake runners check every page that a step reads.
#include <numeric>
#include <random>

#include "server/model/run/decode_buckets.h"
#include "tests/server/engine/scheduler_rig.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

const std::vector<std::vector<model::StateSpec>> kKindsOfState = {{{}},
                                                                  {{}, {.window = 20}},
                                                                  {{.window = 5}},
                                                                  {{}, {.recurrent_pages = 2}},
                                                                  {{.recurrent_pages = 1}}};

model::StepLimits WithDrafts(model::StepLimits limits, bool asynchronous = false) {
  limits.asynchronous = asynchronous;
  limits.drafts = limits.tokens - 1;
  limits.longest_draft = asynchronous ? kLongestShortRun - 1 : 20;
  return limits;
}

// From the fewest pages that can serve, to several times as many.
model::StepLimits RandomState(model::StepLimits limits, std::mt19937& random) {
  limits.groups = kKindsOfState[random() % kKindsOfState.size()];
  const int64_t least = model::PagesForContext(limits.groups, limits.context);
  return WithPages(limits, least + static_cast<int64_t>(random() % 3) * (least + 6));
}

struct Totals {
  void Add(const Rig& rig) {
    for (const Client& client : rig.clients) {
      tokens += client.usage.completion_tokens;
      drafts += client.usage.draft_tokens;
      accepted += client.usage.accepted_draft_tokens;
    }
    preemptions += rig.scheduler.stats().preemptions;
  }

  int64_t tokens = 0;
  int64_t drafts = 0;
  int64_t accepted = 0;
  int64_t preemptions = 0;
};

void AddRandomClient(Rig& rig, std::mt19937& random) {
  TokenizedRequest request = {.prompt = RandomTokens(random() % 3, 1 + random() % 100),
                              .steering = {{.seed = random() % 3}},
                              .uses_prefix_cache = random() % 8 != 0};
  // A next turn, which finds the pages that verifying steps have left.
  if (!rig.clients.empty() && random() % 3 == 0) {
    const Client& earlier = rig.clients[random() % rig.clients.size()];
    request.prompt = Join(earlier.request.prompt, earlier.tokens);
    request.prompt.resize(std::min<size_t>(request.prompt.size(), 120));
  }
  request.max_tokens = 1 + static_cast<int>(random() % (192 - request.prompt.size()));
  if (random() % 10 == 0) request = {.task = Task::kScore, .prompt = request.prompt};
  const bool generates = request.task == Task::kGenerate;
  Client& client = rig.Add(request, generates ? RandomGuiding(random()) : Never);
  if (generates && random() % 4 == 0) client.stop_after = 1 + static_cast<int>(random() % 30);
}

enum class Source { kNgrams, kModel, kHead };

class AnyDraftsTest : public testing::TestWithParam<Source> {};

TEST_P(AnyDraftsTest, NoTokenChangesUnderAnyStateLoadOrEnding) {
  Totals totals;
  for (unsigned seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    model::StepLimits limits = WithDrafts(kFakeLimits, seed % 2 == 1);
    limits.context = 192;
    limits.tokens = 21 + static_cast<int>(random() % 12);
    limits.drafts = limits.tokens - 1;
    limits.short_context = random() % 6 == 0 ? 40 : 0;
    std::optional<model::StepLimits> drafter;
    if (GetParam() == Source::kModel) {
      drafter = limits;
      drafter->context = random() % 4 == 0 ? 64 : 192;
      drafter->short_context = random() % 6 == 0 ? 24 : 0;
      drafter = RandomState(*drafter, random);
    } else if (GetParam() == Source::kHead) {
      drafter = WithPages(limits, 12 + random() % 36);
      drafter->reads_hidden_states = true;
    }
    const SpeculationOptions options = {.ngrams = !drafter || random() % 2 == 0,
                                        .draft_tokens = static_cast<int>(random() % 3) * 5};
    Rig rig(RandomState(limits, random), options, drafter);
    rig.runner.pick = RepeatingToken;
    for (int step = 0; step < 60; ++step) {
      if (random() % 5 == 0) AddRandomClient(rig, random);
      if (!rig.clients.empty() && random() % 25 == 0)
        rig.clients[random() % rig.clients.size()].cancel = true;
      for (Client& client : rig.clients) client.filter_is_ready = random() % 8 != 0;
      rig.Step();
    }
    for (Client& client : rig.clients) client.filter_is_ready = true;
    rig.Finish();
    for (const model::StepPlan& plan : rig.plans) {
      const bool verifies = std::ranges::any_of(plan.runs, &model::StepPlan::Run::drafts);
      const auto is_short = [](const auto& run) { return run.length <= kLongestShortRun; };
      if (limits.asynchronous && verifies && std::ranges::all_of(plan.runs, is_short)) {
        EXPECT_TRUE(model::CanBeGraph(plan, limits));
      }
    }
    totals.Add(rig);
    if (HasFailure()) return;
  }
  EXPECT_GT(totals.accepted, totals.tokens / 10);
  EXPECT_GT(totals.drafts - totals.accepted, totals.tokens / 10);
  EXPECT_GT(totals.preemptions, 20);
}

INSTANTIATE_TEST_SUITE_P(Sources, AnyDraftsTest,
                         testing::Values(Source::kNgrams, Source::kModel, Source::kHead));

// Each of its tokens follows from the one before, so a reply repeats a prompt of all tokens.
int32_t NextInOrder(std::span<const int32_t> history, uint64_t /*seed*/) {
  return (history.back() + 1) % 40;
}

Tokens TokensInOrder() {
  Tokens tokens(41);
  std::iota(tokens.begin(), tokens.end() - 1, 0);
  return tokens;
}

double BoundByMemory(int tokens) { return std::max(1.0, tokens / 8.0); }
double BoundByArithmetic(int tokens) { return tokens; }

TEST(SpeculationTest, ACopyTakesFarFewerSteps) {
  for (const bool asynchronous : {false, true}) {
    Rig rig(WithDrafts(kFakeLimits, asynchronous));
    rig.runner.pick = NextInOrder;
    rig.cost = BoundByMemory;
    const Client& client = rig.Add(TokensInOrder(), 200);
    rig.Finish();
    EXPECT_LT(rig.plans.size(), 45);
    EXPECT_EQ(client.usage.accepted_draft_tokens, client.usage.draft_tokens);
  }
}

TEST(SpeculationTest, UsageCountsTheGuessesThatStepsHad) {
  Rig rig(WithDrafts(kFakeLimits), {.draft_tokens = 4});
  rig.runner.pick = RepeatingToken;
  const Client& client = rig.Add(RandomTokens(1, 20), 200);
  rig.Finish();
  int drafts = 0;
  for (const model::StepPlan& plan : rig.plans) drafts += plan.runs.at(0).drafts;
  EXPECT_EQ(client.usage.draft_tokens, drafts);
  EXPECT_EQ(client.usage.accepted_draft_tokens, 200 - std::ssize(rig.plans));
  EXPECT_GT(client.usage.accepted_draft_tokens, 50);
}

// The seconds for ten rounds of requests, with speculation over those without.
double TimeWithDrafts(const std::function<void(Rig&)>& set_up, int streams, bool has_drafter) {
  std::array<absl::Duration, 2> busy;
  for (const bool drafts : {false, true}) {
    Rig rig(drafts ? WithDrafts(kFakeLimits) : kFakeLimits, {},
            drafts && has_drafter ? std::optional(kFakeLimits) : std::nullopt);
    set_up(rig);
    for (int round = 0; round < 10; ++round) {
      for (int i = 0; i < streams; ++i) rig.Add(RandomTokens(round * streams + i, 4), 240);
      rig.Finish();
    }
    busy[drafts ? 1 : 0] = rig.busy;
  }
  return absl::FDivDuration(busy[1], busy[0]);
}

TEST(SpeculationTest, WhatDoesNotPayIsGivenUp) {
  const auto no_spare_arithmetic = [](Rig& rig) {
    rig.runner.pick = RepeatingToken;
    rig.cost = BoundByArithmetic;
  };
  const auto wrong_guesses = [](Rig& rig) {
    rig.cost = [](int tokens) { return 0.9 + 0.1 * tokens; };
  };
  const auto slow_drafter = [](Rig& rig) {
    static_cast<FakeRunner*>(rig.runner.draft_runner() != nullptr ? rig.runner.draft_runner()
                                                                  : &rig.runner)
        ->pick = HashedToken;
    rig.draft_cost = [](int /*tokens*/) { return 3; };
  };
  EXPECT_LT(TimeWithDrafts(no_spare_arithmetic, 4, /*has_drafter=*/false), 1.02);
  EXPECT_LT(TimeWithDrafts(wrong_guesses, 1, /*has_drafter=*/false), 1.02);
  EXPECT_LT(TimeWithDrafts(wrong_guesses, 1, /*has_drafter=*/true), 1.03);
  EXPECT_LT(TimeWithDrafts(slow_drafter, 1, /*has_drafter=*/true), 1.02);
}

TEST(SpeculationTest, AGoodDraftModelHalvesTheTime) {
  const auto set_up = [](Rig& rig) {
    rig.runner.pick = RepeatingToken;
    rig.cost = BoundByMemory;
  };
  EXPECT_LT(TimeWithDrafts(set_up, 1, /*has_drafter=*/true), 0.5);
}

TEST(SpeculationTest, AGpuStillPlansAheadWhenNothingIsGuessed) {
  Rig rig(WithDrafts(kFakeLimits, /*asynchronous=*/true));
  rig.runner.pick = [](std::span<const int32_t> history, uint64_t /*seed*/) {
    return static_cast<int32_t>(history.size());
  };
  rig.Add({0}, 100);
  for (int step = 0; step < 90; ++step) {
    rig.Steps(1);
    ASSERT_EQ(rig.scheduler.steps_in_flight(), 1);
  }
  rig.Finish();
}

TEST(SpeculationTest, ADraftModelCachesPrefixesForEachTenant) {
  Rig rig(WithDrafts(kFakeLimits), {.draft_tokens = 1}, kFakeLimits);
  const auto tokens_drafted_for = [&](uint8_t tenant) {
    rig.Add({.prompt = RandomTokens(1, 100), .max_tokens = 12, .tenant = {tenant}});
    rig.Finish();
    return std::exchange(rig.drafted_tokens, 0);
  };
  EXPECT_GT(tokens_drafted_for(1), 100);
  EXPECT_LT(tokens_drafted_for(1), 40);
  EXPECT_GT(tokens_drafted_for(2), 100);
}

TEST(SpeculationTest, AChunkThatASnapshotCutsToOneTokenHasNoDraft) {
  for (int length = 56; length < 100; ++length) {
    model::StepLimits limits = WithDrafts(kFakeLimits);
    limits.tokens = 21;  // so three chunks end a token before the fourth page does
    limits.drafts = 20;
    limits.groups.push_back({.recurrent_pages = 2});
    Rig rig(limits, {.draft_tokens = 4});
    rig.Add(Tokens(length, 7), 8);
    rig.Finish();
    if (length == 75) {
      EXPECT_EQ(rig.RunLengths(3), std::vector{1});
    }
  }
}

TEST(SpeculationTest, AHybridIsChargedForItsReplays) {
  for (const double slope : {0.1, 0.2, 0.3, 0.5}) {
    std::array<absl::Duration, 2> busy;
    for (const bool drafts : {false, true}) {
      model::StepLimits limits = drafts ? WithDrafts(kFakeLimits) : kFakeLimits;
      limits.groups.push_back({.recurrent_pages = 2});
      Rig rig(limits);
      rig.runner.pick = [](std::span<const int32_t> history, uint64_t seed) {
        return HashedToken(history, seed) % 4;
      };
      rig.cost = [slope](int tokens) { return 1 + slope * (tokens - 1); };
      for (int round = 0; round < 10; ++round) {
        rig.Add(RandomTokens(round, 4), 240);
        rig.Finish();
      }
      busy[drafts ? 1 : 0] = rig.busy;
    }
    EXPECT_LT(absl::FDivDuration(busy[1], busy[0]), 1.02) << slope;
  }
}

TEST(SpeculationTest, ADraftModelThatCannotPayNeverReadsALongPrompt) {
  Rig rig(WithDrafts(kFakeLimits), {}, kFakeLimits);
  rig.draft_cost = [](int /*tokens*/) { return 1; };
  rig.Add(RandomTokens(1, 200), 40);
  rig.Finish();
  EXPECT_LT(rig.drafted_tokens, 8);
}

TEST(SpeculationTest, AHybridsNextTurnResumesFromTheEndOfItsReply) {
  model::StepLimits limits = WithDrafts(kFakeLimits);
  limits.groups.push_back({.recurrent_pages = 2});
  Rig rig(limits, {.draft_tokens = 7});
  rig.runner.pick = RepeatingToken;
  const Client& first = rig.Add(RandomTokens(1, 20), 120);
  rig.Finish();
  EXPECT_GT(first.usage.accepted_draft_tokens, 30);
  const Client& second = rig.Add(Join(first.request.prompt, first.tokens), 1);
  rig.Finish();
  EXPECT_EQ(second.usage.cached_tokens, 128);
}

}  // namespace
}  // namespace bitsift::engine
