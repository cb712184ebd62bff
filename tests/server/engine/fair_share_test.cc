// How a scheduler divides its batch, its pages and its time among accounts.
#include <random>

#include "tests/server/engine/scheduler_rig.h"
#include "tests/testing.h"

namespace bitsift::engine {
namespace {

constexpr Account kHeavy = 1;
constexpr Account kLight = 2;

// The parameter says whether the device is asynchronous.
class FairShareTest : public testing::TestWithParam<bool> {
 protected:
  static model::StepLimits Limits(int sequences, int pages = 4096, int context = 2048) {
    model::StepLimits limits = kFakeLimits;
    limits.tokens = 512;
    limits.sequences = sequences;
    limits.context = context;
    limits.asynchronous = GetParam();
    return WithPages(limits, pages);
  }

  // Not quite the costs that the scheduler assumes.
  static double StepCost(int tokens) { return (GetParam() ? 80 : 6) + tokens; }

  static Client& Ask(Rig& rig, Account account, int prompt, int reply, int priority = 0,
                     Guiding guiding = Never) {
    rig.cost = StepCost;
    return rig.Add({.prompt = RandomTokens(rig.clients.size() + 1, prompt),
                    .max_tokens = reply,
                    .account = account,
                    .priority = priority},
                   std::move(guiding));
  }

  static double TimeUntilEnd(Rig& rig, const Client& client) {
    const absl::Duration start = rig.busy;
    while (!client.end && rig.Step()) continue;
    return absl::ToDoubleSeconds(rig.busy - start);
  }
};

TEST_P(FairShareTest, AShortRequestBesideAnyFloodTakesAtMostThriceAsLongPlusAStep) {
  struct Flood {
    int requests;
    int prompt;
    int reply;
    int pages;
  };
  for (const auto [requests, prompt, reply, pages] :
       {Flood{200, 8, 300, 4096}, Flood{40, 1500, 20, 4096}, Flood{300, 12, 1, 4096},
        Flood{40, 400, 400, 160}, Flood{3, 2000, 40, 128}}) {
    for (const auto& [own_prompt, own_reply] : {std::pair(4, 1), {20, 8}, {30, 60}}) {
      Rig idle(Limits(64, pages));
      const double alone = TimeUntilEnd(idle, Ask(idle, kLight, own_prompt, own_reply));
      Rig rig(Limits(64, pages));
      for (int i = 0; i < requests; ++i) Ask(rig, kHeavy, prompt, reply);
      rig.Steps(4);
      const double beside = TimeUntilEnd(rig, Ask(rig, kLight, own_prompt, own_reply));
      EXPECT_LE(beside, 3 * alone + StepCost(512))
          << requests << " of " << prompt << ", " << own_reply;
      if (!GetParam()) {
        // Of which the step that it arrives in is no part here.
        EXPECT_LE(beside, 3 * alone) << requests << " of " << prompt << ", " << own_reply;
      }
      for (Client& client : rig.clients) client.cancel = true;
      rig.Finish();
    }
  }
}

TEST_P(FairShareTest, AnAccountAloneHasTheWholeBatchAndEqualOnesShareEveryStep) {
  for (const int accounts : {1, 2, 16}) {
    Rig rig(Limits(16));
    for (int i = 0; i < 16; ++i) Ask(rig, i % accounts, 4, 30);
    rig.Finish();
    EXPECT_EQ(rig.plans.size(), 30) << accounts;
  }
}

TEST_P(FairShareTest, LightAccountsThatComeAndGoLeaveAHeavyOneHalfOfTheTime) {
  const auto time_of_heavy = [](bool is_shared) {
    Rig rig(Limits(256));
    for (int i = 0; i < 199; ++i) Ask(rig, kHeavy, 2, 40);
    const Client& last = Ask(rig, kHeavy, 2, 40);
    for (Account account = kLight; !last.end; ++account) {
      if (is_shared) Ask(rig, account, 2, 1);
      rig.Step();
    }
    return rig.busy;
  };
  EXPECT_LE(time_of_heavy(true), 2.5 * time_of_heavy(false));
}

TEST_P(FairShareTest, AccountsTakeTurnsAtABatchOfOne) {
  Rig rig(Limits(1));
  for (int i = 0; i < 4; ++i) Ask(rig, kHeavy, 4, 10);
  rig.Steps(2);
  const Client& light = Ask(rig, kLight, 4, 10);
  TimeUntilEnd(rig, light);
  EXPECT_TRUE(rig.clients[0].end && !rig.clients[1].end);
  rig.Finish();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 0);
}

TEST_P(FairShareTest, PriorityOrdersAnAccountsOwnRequestsAndNobodyElses) {
  Rig rig(Limits(2));
  const Client& other = Ask(rig, kLight, 4, 100, /*priority=*/9);
  const Client& lazy = Ask(rig, kHeavy, 4, 50, /*priority=*/1);
  rig.Steps(3);
  const Client& usual = Ask(rig, kHeavy, 4, 10);
  const Client& urgent = Ask(rig, kHeavy, 4, 10, /*priority=*/-1);
  TimeUntilEnd(rig, urgent);
  EXPECT_LE(usual.tokens.size(), 1);
  EXPECT_LE(lazy.tokens.size(), 4);
  EXPECT_GE(other.tokens.size(), 13);
  TimeUntilEnd(rig, usual);
  EXPECT_FALSE(lazy.end);
  rig.Finish();
}

TEST_P(FairShareTest, ARequestThatFillsTheCacheFinishesAmongEndlessSmallOnes) {
  Rig rig(Limits(8, 32, 512));
  const Client& large = Ask(rig, kHeavy, 470, 40);
  for (int steps = 0; !large.end; ++steps) {
    ASSERT_LT(steps, 2000);
    if (steps % 3 == 0) Ask(rig, kLight + steps % 2, 20, 4);
    rig.Step();
  }
  rig.Finish();
}

TEST_P(FairShareTest, ARequestThatWaitsForTheWholeCacheBlocksNoOtherAccount) {
  Rig rig(Limits(8, 32, 512));
  const Client& stream = Ask(rig, 3, 40, 200);
  rig.Steps(2);
  const Client& large = Ask(rig, kHeavy, 500, 4);
  rig.Steps(2);
  const Client& small = Ask(rig, kLight, 4, 4);
  rig.Steps(8);
  EXPECT_TRUE(small.end);
  // They overlap, so the cache is never empty by itself.
  for (int steps = 0; !large.end; ++steps) {
    ASSERT_LT(steps, 2000);
    if (steps % 10 == 0) Ask(rig, kLight + 2 + steps, 4, 30);
    rig.Step();
  }
  EXPECT_TRUE(stream.end);
  rig.Finish();
}

TEST_P(FairShareTest, PriorityPreemptsThoughAnotherAccountIsWaiting) {
  Rig rig(Limits(4));
  for (int i = 0; i < 2; ++i) Ask(rig, kLight, 40, 100, /*priority=*/1);
  for (int i = 0; i < 4; ++i) Ask(rig, kHeavy, 4, 100);
  rig.Steps(3);
  const Client& urgent = Ask(rig, kLight, 4, 4);
  rig.Steps(8);
  EXPECT_TRUE(urgent.end);
  rig.Finish();
}

TEST_P(FairShareTest, RandomTrafficGetsTheTokensThatItWouldAlone) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    std::mt19937 random(seed);
    model::StepLimits limits = kFakeLimits;
    if (seed % 3 == 1) limits.groups.push_back({.window = 24});
    if (seed % 3 == 2) limits.groups.push_back({.recurrent_pages = 3});
    limits = WithPages(limits, model::PagesForContext(limits.groups, limits.context) + seed % 20);
    limits.asynchronous = GetParam();
    limits.drafts = seed % 2 == 0 ? 8 : 0;
    limits.longest_draft = seed % 2 == 0 ? 3 : 0;
    Rig rig(limits, {.draft_tokens = 3});
    for (int i = 0; i < 40; ++i) {
      const int prompt = 1 + random() % (i % 5 == 0 ? 190 : 20);
      const Account account = random() % 4 / 3 * (1 + random() % 3);
      const int reply = 1 + random() % 60;
      const int priority = random() % 3;
      Ask(rig, account, prompt, reply, priority, RandomGuiding(random()));
      if (random() % 8 == 0) rig.clients[random() % rig.clients.size()].cancel = true;
      for (int steps = random() % 8; steps > 0; --steps) rig.Step();
    }
    rig.Finish();
  }
}

INSTANTIATE_TEST_SUITE_P(Devices, FairShareTest, testing::Bool());

class CpuFairShareTest : public FairShareTest {};

TEST_P(CpuFairShareTest, AStreamThatWaitsForItsMaskIsStillProtectedFromLongPrompts) {
  Rig rig(Limits(4));
  Client& stream = Ask(rig, kHeavy, 4, 10, 0, Always);
  rig.Steps(2);
  stream.filter_is_ready = false;
  Ask(rig, kHeavy, 1000, 1);
  rig.Steps(1);
  EXPECT_EQ(rig.plans.back().tokens.size(), Scheduler::kPromptTokensBesideDecodes);
  stream.filter_is_ready = true;
  rig.Finish();
}

TEST_P(CpuFairShareTest, StepsStayShortForAWhileAfterAnotherAccountHasCalled) {
  Rig rig(Limits(4));
  Ask(rig, kLight, 4, 1);
  rig.Finish();
  Ask(rig, kHeavy, 2000, 1);
  rig.Steps(2);
  EXPECT_EQ(rig.plans.back().tokens.size(), Scheduler::kPromptTokensBesideDecodes);
  rig.now += absl::Minutes(1);
  rig.Steps(1);
  EXPECT_EQ(rig.plans.back().tokens.size(), 512);
  rig.Finish();
}

TEST_P(CpuFairShareTest, ALightAccountsMaskIsAwaitedButNotForLong) {
  Rig rig(Limits(64));
  for (int i = 0; i < 60; ++i) Ask(rig, kHeavy, 4, 50);
  rig.Steps(2);
  Client& light = Ask(rig, kLight, 4, 10, 0, Always);
  rig.Steps(1);
  light.filter_is_ready = false;
  EXPECT_FALSE(rig.Step());
  rig.now += absl::Milliseconds(1);
  light.filter_is_ready = true;
  rig.Steps(1);
  EXPECT_EQ(rig.plans.back().runs.size(), 1);

  light.filter_is_ready = false;
  EXPECT_FALSE(rig.Step());
  rig.now += absl::Milliseconds(5);
  rig.Steps(1);
  EXPECT_EQ(rig.plans.back().runs.size(), 60);
  light.filter_is_ready = true;
  rig.Finish();
}

INSTANTIATE_TEST_SUITE_P(Cpu, CpuFairShareTest, testing::Values(false));

}  // namespace
}  // namespace bitsift::engine
