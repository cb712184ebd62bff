#include "server/engine/schedule/scheduler.h"

#include <deque>
#include <random>

#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift {
namespace {

using absl::StatusCode;
using ::testing::ElementsAre;

struct Client final : JobListener {
  absl::Status CheckWanted() const override {
    return cancel ? absl::CancelledError("cancelled") : absl::OkStatus();
  }
  bool OnToken(const SampleResult& sample) override {
    EXPECT_FALSE(end);
    tokens.push_back(sample.token);
    logprobs.push_back(sample.logprob);
    return std::ssize(tokens) != stop_after;
  }
  void OnEnd(const absl::Status& status, const Usage& final_usage) override {
    EXPECT_FALSE(end);
    end = status;
    usage = final_usage;
  }

  Job job;
  bool cancel = false;
  int stop_after = 0;
  Tokens tokens;
  std::vector<float> logprobs;
  std::optional<absl::Status> end;
  Usage usage;
};

// Steps a scheduler as the engine does, with a clock that moves a second for each step.
class Rig {
 public:
  explicit Rig(const StepLimits& limits) : runner(limits), scheduler(limits) {}

  Client& Add(const Job& job) {
    Client& client = clients.emplace_back();
    client.job = job;
    scheduler.Add(job, client);
    return client;
  }
  Client& Add(const Tokens& prompt, int max_tokens) {
    return Add({.prompt = prompt, .max_tokens = max_tokens, .settings = {.seed = clients.size()}});
  }

  // Completes a step, after planning as far ahead as the device allows. False if there was none.
  bool Step() {
    const int depth = runner.limits().asynchronous ? StepRunner::kMaxStepsInFlight : 1;
    while (scheduler.steps_in_flight() < depth) {
      const StepPlan* plan = scheduler.Plan(now);
      if (plan == nullptr) break;
      runner.Submit(*plan);
      plans.push_back(*plan);
    }
    if (scheduler.steps_in_flight() == 0) return false;
    scheduler.Complete(*runner.Collect());
    now += absl::Seconds(1);
    return true;
  }
  void Steps(int count) {
    for (int i = 0; i < count; ++i) ASSERT_TRUE(Step());
  }

  // Runs to the end, and checks every job against the trivial model.
  void Finish() {
    for (int steps = 0; Step(); ++steps) ASSERT_LT(steps, 100'000) << "no progress";
    const SchedulerStats stats = scheduler.stats();
    EXPECT_EQ(stats.running + stats.waiting + stats.used_pages, 0);
    for (const Client& client : clients) Check(client);
  }

  std::vector<int> RunLengths(size_t step) const {
    std::vector<int> lengths;
    for (const StepPlan::Run& run : plans.at(step).runs) lengths.push_back(run.length);
    return lengths;
  }

  FakeRunner runner;
  std::deque<Client> clients;
  Scheduler scheduler;
  std::vector<StepPlan> plans;
  absl::Time now = absl::UnixEpoch();

 private:
  static void Check(const Client& client) {
    ASSERT_TRUE(client.end);
    const Job& job = client.job;
    const int count = static_cast<int>(client.tokens.size());
    const bool scoring = job.task == Task::kScore;
    const int most = scoring ? static_cast<int>(job.prompt.size()) - 1 : job.max_tokens;
    if (client.end->ok()) {
      EXPECT_EQ(count, client.stop_after > 0 ? std::min(client.stop_after, most) : most);
    }
    EXPECT_EQ(client.usage.prompt_tokens, job.prompt.size());
    EXPECT_LT(client.usage.cached_tokens, scoring ? 1 : job.prompt.size());
    EXPECT_EQ(client.usage.completion_tokens, scoring ? 0 : count);
    if (!scoring) {
      EXPECT_EQ(client.tokens, HashedReply(job.prompt, job.settings.seed, count));
      return;
    }
    for (int i = 0; i < count; ++i) {
      const float expected = HashedLogprob(std::span(job.prompt).first(i + 1), job.prompt[i + 1]);
      ASSERT_EQ(client.logprobs[i], expected);
    }
  }
};

Tokens Join(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// The parameter says whether the device is asynchronous.
class SchedulerTest : public testing::TestWithParam<bool> {
 protected:
  static StepLimits Limits(int pages = kFakeLimits.pages, int context = kFakeLimits.context) {
    StepLimits limits = kFakeLimits;
    limits.pages = pages;
    limits.context = context;
    limits.asynchronous = GetParam();
    return limits;
  }
};

TEST_P(SchedulerTest, CutsAPromptIntoChunksAndRunsNothingAfterTheLastToken) {
  Rig rig(Limits());
  rig.Add(RandomTokens(1, 70), 3);
  rig.Finish();
  std::vector<size_t> sizes;
  sizes.reserve(rig.plans.size());
  for (const StepPlan& plan : rig.plans) sizes.push_back(plan.tokens.size());
  EXPECT_THAT(sizes, ElementsAre(32, 32, 6, 1, 1));
  EXPECT_EQ(rig.plans.back().tokens[0] == PendingToken(0), GetParam());
}

TEST_P(SchedulerTest, AStreamGetsATokenInEveryStepOfAnothersPrompt) {
  StepLimits limits = Limits(128, 1024);
  limits.tokens = 256;
  Rig rig(limits);
  const Client& stream = rig.Add({1}, 100);
  rig.Steps(2);
  const size_t next = rig.plans.size();
  rig.Add(RandomTokens(1, 1000), 1);
  rig.Steps(20);
  EXPECT_EQ(stream.tokens.size(), 22);
  EXPECT_THAT(rig.RunLengths(next),
              ElementsAre(1, GetParam() ? 255 : Scheduler::kPromptTokensBesideDecodes));
  rig.Finish();
}

TEST_P(SchedulerTest, AShortPromptOvertakesALongOneThatStillMoves) {
  Rig rig(Limits());
  const Client& longer = rig.Add(RandomTokens(1, 200), 1);
  const Client& shorter = rig.Add(RandomTokens(2, 30), 1);
  rig.Steps(2);
  EXPECT_TRUE(shorter.end && !longer.end);
  EXPECT_THAT(rig.RunLengths(0), ElementsAre(16, 16));
  rig.Finish();
}

TEST_P(SchedulerTest, EqualPromptsFinishOneAfterTheOther) {
  Rig rig(Limits());
  for (int i = 0; i < 3; ++i) rig.Add(RandomTokens(i, 64), 1);
  for (const Client& client : rig.clients) {
    EXPECT_FALSE(client.end);
    rig.Steps(2);
    EXPECT_TRUE(client.end);
  }
  rig.Finish();
}

TEST_P(SchedulerTest, ReusesFullPagesButAlwaysRunsTheLastPromptToken) {
  Rig rig(Limits());
  const Tokens prompt = RandomTokens(1, 48);
  rig.Add(prompt, 1);
  rig.Finish();
  const Client& same = rig.Add(prompt, 2);
  const Client& longer = rig.Add(Join(prompt, {7}), 2);
  const Client& shifted = rig.Add(Tokens(prompt.begin() + kPageTokens, prompt.end()), 2);
  rig.Finish();
  EXPECT_EQ(same.usage.cached_tokens, 32);
  EXPECT_EQ(longer.usage.cached_tokens, 48);
  EXPECT_EQ(shifted.usage.cached_tokens, 0);
}

TEST_P(SchedulerTest, JobsThatArriveTogetherEndUpSharingTheirPrefix) {
  Rig rig(Limits());
  const Tokens prefix = RandomTokens(1, 128);
  for (int32_t i = 0; i < 4; ++i) rig.Add(Join(prefix, {i, i}), 12);
  rig.Steps(9);
  EXPECT_EQ(rig.scheduler.stats().used_pages, 8 + 4);
  rig.Finish();
  EXPECT_GE(rig.clients.back().usage.cached_tokens, 96);
}

TEST_P(SchedulerTest, EvictsAPrefixFromItsEnd) {
  Rig rig(Limits(6, 96));
  const Tokens prompt = RandomTokens(1, 65);
  rig.Add(prompt, 1);
  rig.Finish();
  rig.Add(RandomTokens(2, 64), 1);  // two free pages, and two of the four cached
  rig.Finish();
  const Client& again = rig.Add(prompt, 1);
  rig.Finish();
  EXPECT_EQ(again.usage.cached_tokens, 32);
}

TEST_P(SchedulerTest, AScoreNeitherReadsNorFillsTheCache) {
  Rig rig(Limits());
  const Tokens prompt = RandomTokens(1, 70);
  rig.Add({.task = Task::kScore, .prompt = prompt});
  rig.Add({.task = Task::kScore, .prompt = {5}});
  rig.Finish();
  EXPECT_EQ(rig.scheduler.stats().cached_pages, 0);
  rig.Add(prompt, 1);
  rig.Finish();
  const size_t next = rig.plans.size();
  rig.Add({.task = Task::kScore, .prompt = prompt});
  rig.Finish();
  EXPECT_EQ(rig.plans[next].runs[0].position, 0);
}

TEST_P(SchedulerTest, ACancelFreesPagesWithinTwoStepsAndKeepsTheReplyCached) {
  Rig rig(Limits());
  Client& client = rig.Add(RandomTokens(1, 20), 200);
  rig.Steps(40);
  client.cancel = true;
  rig.Step();
  EXPECT_EQ(rig.scheduler.stats().used_pages, 0);
  EXPECT_THAT(*client.end, IsError(StatusCode::kCancelled, "cancelled"));
  const Client& resumed = rig.Add(Join(client.job.prompt, client.tokens), 5);
  rig.Finish();
  EXPECT_EQ(resumed.usage.cached_tokens, 48);
}

TEST_P(SchedulerTest, ACancelDuringPrefillKeepsEveryChunkThatRan) {
  Rig rig(Limits());
  Client& client = rig.Add(RandomTokens(1, 200), 1);
  rig.Steps(2);
  client.cancel = true;
  rig.Step();
  EXPECT_EQ(rig.scheduler.stats().used_pages, 0);
  EXPECT_EQ(rig.scheduler.stats().cached_pages, 2 * rig.plans.size());
  rig.Finish();
}

TEST_P(SchedulerTest, DeadlinesAndCancelsReachTheQueue) {
  Rig rig(Limits());
  const absl::Time deadline = rig.now + absl::Seconds(5);
  const Client& running = rig.Add({.prompt = {1}, .max_tokens = 50, .deadline = deadline});
  for (int i = 0; i < 4; ++i) rig.Add({2}, 50);
  const Client& late = rig.Add({.prompt = {3}, .max_tokens = 50, .deadline = deadline});
  Client& cancelled = rig.Add({4}, 50);
  rig.Steps(5);
  EXPECT_FALSE(running.end || late.end);
  cancelled.cancel = true;
  rig.Steps(1);
  EXPECT_THAT(running.end.value(), IsError(StatusCode::kDeadlineExceeded, "deadline"));
  EXPECT_THAT(late.end.value(), IsError(StatusCode::kDeadlineExceeded, "deadline"));
  EXPECT_THAT(cancelled.end.value(), IsError(StatusCode::kCancelled, "cancelled"));
  rig.Finish();
}

TEST_P(SchedulerTest, SmallJobsDoNotPassALargeOneInTheQueue) {
  Rig rig(Limits(8, 128));
  rig.Add(RandomTokens(1, 20), 10);
  const Client& large = rig.Add(RandomTokens(2, 120), 2);
  const Client& small = rig.Add({1}, 1);
  while (large.tokens.empty()) {
    ASSERT_TRUE(small.tokens.empty());
    rig.Steps(1);
  }
  rig.Finish();
}

TEST_P(SchedulerTest, PreemptsTheYoungestAndDoesNotThrash) {
  Rig rig(Limits(8, 128));
  const Client& older = rig.Add(RandomTokens(1, 10), 100);
  const Client& younger = rig.Add(RandomTokens(2, 10), 100);
  rig.Steps(100);
  EXPECT_TRUE(older.end && !younger.end);
  rig.Finish();
  EXPECT_EQ(rig.scheduler.stats().preemptions, 1);
  EXPECT_EQ(younger.usage.cached_tokens, 0);
  // It resumed from the one page of its four that the older one did not need.
  EXPECT_EQ(rig.plans[100].runs[0].position, kPageTokens);
}

TEST_P(SchedulerTest, LogitsThatAreNotFiniteFailOnlyTheirOwnJob) {
  Rig rig(Limits());
  rig.runner.pick = [](std::span<const int32_t> history, uint64_t seed) {
    return history[0] == 1 && history.size() == 15 ? kNoToken : HashedToken(history, seed);
  };
  const Client& broken = rig.Add({1}, 40);
  const Client& sound = rig.Add({2}, 40);
  rig.Finish();
  EXPECT_THAT(*broken.end, IsError(StatusCode::kInternal, "position 14 are not finite"));
  EXPECT_OK(*sound.end);
  EXPECT_EQ(rig.scheduler.stats().cached_pages, 2);
}

TEST_P(SchedulerTest, ASequenceThatOutgrowsTheShortContextIsComputedAgain) {
  StepLimits limits = Limits();
  limits.short_context = 20;
  Rig rig(limits);
  const Tokens prompt = RandomTokens(1, 19);
  const Client& crossing = rig.Add(prompt, 4);
  rig.Finish();
  const Client& longer = rig.Add(Join(prompt, {1, 2}), 1);
  rig.Finish();
  const Client& shorter = rig.Add(Join(prompt, {1}), 1);
  rig.Finish();

  std::vector<std::tuple<int, int, bool>> runs;
  runs.reserve(rig.plans.size());
  for (const StepPlan& plan : rig.plans)
    runs.emplace_back(plan.runs[0].position, plan.runs[0].length, plan.runs[0].short_rope);
  using testing::FieldsAre;
  EXPECT_THAT(
      runs, ElementsAre(FieldsAre(0, 19, true), FieldsAre(19, 1, true), FieldsAre(0, 21, false),
                        FieldsAre(21, 1, false), FieldsAre(16, 5, false), FieldsAre(16, 4, true)));
  EXPECT_EQ(crossing.usage.cached_tokens, 0);
  EXPECT_EQ(longer.usage.cached_tokens, 16);
  EXPECT_EQ(shorter.usage.cached_tokens, 16);
}

// Jobs that often continue or branch from earlier ones, so that they meet in the cache.
void AddRandomJob(Rig& rig, std::mt19937& random) {
  const int context = rig.runner.limits().context;
  Job job{.settings = {.seed = random() % 2}};
  if (!rig.clients.empty() && random() % 4 != 0) {
    const size_t age = random() % std::min<size_t>(rig.clients.size(), 6);
    const Client& earlier = rig.clients[rig.clients.size() - 1 - age];
    job.prompt = Join(earlier.job.prompt, earlier.tokens);
    if (random() % 2 == 0) job.prompt.resize(1 + random() % job.prompt.size());
  }
  if (job.prompt.empty() || random() % 2 == 0) {
    job.prompt = Join(job.prompt, RandomTokens(random() % 3, 1 + random() % 40));
  }
  job.prompt.resize(std::min<size_t>(job.prompt.size(), context - 1));
  if (random() % 8 == 0) {
    job.task = Task::kScore;
  } else {
    job.max_tokens = 1 + random() % (context - job.prompt.size());
  }
  if (random() % 8 == 0) job.deadline = rig.now + absl::Seconds(random() % 40);
  Client& client = rig.Add(job);
  if (random() % 4 == 0) client.stop_after = 1 + random() % 20;
}

void CancelAll(Rig& rig) {
  for (Client& client : rig.clients) client.cancel = true;
  rig.Step();
  rig.Step();
  EXPECT_EQ(rig.scheduler.stats().used_pages, 0);
  for (const Client& client : rig.clients) EXPECT_TRUE(client.end);
}

TEST_P(SchedulerTest, RandomOperationsAgreeWithTheTrivialModel) {
  int64_t preemptions = 0;
  int cached_tokens = 0;
  for (int seed = 0; seed < 84 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    StepLimits limits = Limits(6 + seed % 11, 96);
    limits.sequences = 1 + seed % 7;
    limits.tokens = limits.sequences + (seed % 4) * 23;
    limits.short_context = seed % 3 == 0 ? seed : 0;
    Rig rig(limits);
    while (rig.clients.size() < 50) {
      if (random() % 6 == 0) AddRandomJob(rig, random);
      if (random() % 10 == 0 && !rig.clients.empty()) {
        rig.clients[random() % rig.clients.size()].cancel = true;
      }
      if (random() % 200 == 0) CancelAll(rig);
      if (random() % 4 != 0) rig.Step();
    }
    rig.Finish();
    preemptions += rig.scheduler.stats().preemptions;
    for (const Client& client : rig.clients) cached_tokens += client.usage.cached_tokens;
  }
  // Otherwise the operations miss what is hardest to get right.
  EXPECT_GT(preemptions, 20);
  EXPECT_GT(cached_tokens, 5000);
}

INSTANTIATE_TEST_SUITE_P(Devices, SchedulerTest, testing::Bool(), [](const auto& info) {
  return info.param ? "Asynchronous" : "Synchronous";
});

}  // namespace
}  // namespace bitsift
