// A scheduler on the fake runner, with clients whose replies are checked against the trivial model.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "kernels/random.h"
#include "server/engine/schedule/scheduler.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

namespace bitsift::engine {

inline Tokens Join(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// Whether the token at an index of a reply has a filter.
using Guiding = std::function<bool(int index)>;

inline bool Never(int /*index*/) { return false; }
inline bool Always(int /*index*/) { return true; }

// Guided in none, all or some of a reply's stretches, which have from 1 to 20 tokens.
inline Guiding RandomGuiding(uint64_t seed) {
  if (seed % 6 == 0) return Always;
  if (seed % 6 > 3) return Never;
  return [seed](int index) { return RandomBits(seed, index / (1 + seed / 6 % 20)) % 2 == 0; };
}

struct Client final : SequenceListener {
  // A guided reply's format. It changes with each token, so a stale filter changes the reply.
  // Now and then it is empty, which allows any token.
  static std::span<const int32_t> AllowedAt(size_t index) {
    static constexpr std::array kTokens = {3, 5, 8, 13, 21, 34};
    return std::span(kTokens).subspan(index % 3 * 2, index % 7 == 6 ? 0 : 2);
  }

  // It takes the reply to stay guided, and now and then does not know a filter.
  struct Ahead final : Lookahead {
    explicit Ahead(size_t start) : index(start) {}
    std::optional<model::TokenFilter> NextFilter() const override {
      if (index % 11 == 10) return std::nullopt;
      return model::TokenFilter{.listed = AllowedAt(index)};
    }
    int32_t ForcedToken() const override {
      return index % 2 == 0 && !AllowedAt(index).empty() ? AllowedAt(index)[0] : kNoToken;
    }
    void Accept(int32_t token) override {
      const std::span<const int32_t> allowed = AllowedAt(index++);
      EXPECT_TRUE(allowed.empty() || std::ranges::count(allowed, token) > 0);
    }

    size_t index;
  };

  std::unique_ptr<Lookahead> LookAhead() const override {
    return std::make_unique<Ahead>(tokens.size());
  }
  absl::Status CheckWanted() const override {
    return cancel ? absl::CancelledError("cancelled") : absl::OkStatus();
  }
  bool guided() const override { return guiding(static_cast<int>(tokens.size())); }
  std::optional<model::TokenFilter> NextFilter() const override {
    EXPECT_TRUE(guided());
    if (!filter_is_ready) return std::nullopt;
    return model::TokenFilter{.listed = AllowedAt(tokens.size())};
  }
  void OnAlternatives(const model::Alternatives& likeliest) override {
    for (const TokenLogprob one : likeliest) alternatives.push_back(one.token);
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

  TokenizedRequest request;
  Guiding guiding = Never;
  bool cancel = false;
  bool filter_is_ready = true;
  int stop_after = 0;
  Tokens tokens;
  std::vector<float> logprobs;
  Tokens alternatives;
  std::optional<absl::Status> end;
  Usage usage;
};

// Steps a scheduler as the engine does, with a clock that moves a second for each step.
class Rig {
 public:
  explicit Rig(const model::StepLimits& limits, SpeculationOptions speculation = {},
               const std::optional<model::StepLimits>& drafter = std::nullopt)
      : runner(limits), scheduler(limits, speculation, StepsOf(drafter)) {}

  Client& Add(const TokenizedRequest& request, Guiding guiding = Never) {
    Client& client = clients.emplace_back();
    client.request = request;
    client.guiding = std::move(guiding);
    scheduler.Add(request, client);
    return client;
  }
  Client& Add(const Tokens& prompt, int max_tokens) {
    return Add(
        {.prompt = prompt, .max_tokens = max_tokens, .steering = {{.seed = clients.size()}}});
  }

  // Completes a step, after planning as far ahead as the device allows. False if there was none.
  bool Step() {
    const int depth = runner.limits().asynchronous ? model::StepRunner::kMaxStepsInFlight : 1;
    while (scheduler.steps_in_flight() < depth) {
      const model::StepPlan* plan = scheduler.Plan(now);
      if (plan == nullptr) break;
      runner.Submit(*plan);
      plans.push_back(*plan);
    }
    if (scheduler.steps_in_flight() == 0) return false;
    const size_t tokens = plans[plans.size() - scheduler.steps_in_flight()].tokens.size();
    const absl::Duration took = absl::Seconds(cost(static_cast<int>(tokens)));
    busy += took;
    scheduler.Complete(*runner.Collect(), took);
    now += absl::Seconds(1);
    return true;
  }
  void Steps(int count) {
    for (int i = 0; i < count; ++i) ASSERT_TRUE(Step());
  }

  // Runs to the end, and checks every request against the trivial model.
  void Finish() {
    for (int steps = 0; Step(); ++steps) ASSERT_LT(steps, 100'000) << "no progress";
    const SchedulerStats stats = scheduler.stats();
    EXPECT_EQ(stats.running + stats.waiting + stats.used_pages + stats.used_draft_pages, 0);
    for (; checked_ < clients.size(); ++checked_) Check(clients[checked_]);
  }

  std::vector<int> RunLengths(size_t step) const {
    std::vector<int> lengths;
    for (const model::StepPlan::Run& run : plans.at(step).runs) lengths.push_back(run.length);
    return lengths;
  }

  // The seconds that the scheduler is told a step has taken, by its tokens, and their total.
  std::function<double(int)> cost = [](int /*tokens*/) { return 1; };
  std::function<double(int)> draft_cost = [](int /*tokens*/) { return 0.05; };
  absl::Duration busy;
  int draft_steps = 0;
  int64_t drafted_tokens = 0;  // that those have run

  FakeRunner runner;
  std::deque<Client> clients;
  Scheduler scheduler;
  std::vector<model::StepPlan> plans;
  absl::Time now = absl::UnixEpoch();

 private:
  std::optional<DraftSteps> StepsOf(const std::optional<model::StepLimits>& limits) {
    if (!limits) return std::nullopt;
    const auto run = [this, &drafter = runner.AddDrafter(*limits)](const model::StepPlan& plan) {
      EXPECT_EQ(runner.steps_in_flight(), 0);
      drafter.Submit(plan);
      const absl::Duration took = absl::Seconds(draft_cost(static_cast<int>(plan.tokens.size())));
      busy += took;
      ++draft_steps;
      drafted_tokens += std::ssize(plan.tokens);
      return DraftSteps::Outcome{*drafter.Collect(), took};
    };
    return DraftSteps{*limits, run};
  }

  void Check(const Client& client) const {
    ASSERT_TRUE(client.end);
    const TokenizedRequest& request = client.request;
    const int count = static_cast<int>(client.tokens.size());
    const bool scoring = request.task == Task::kScore;
    const int most = scoring ? static_cast<int>(request.prompt.size()) - 1 : request.max_tokens;
    if (client.end->ok()) {
      EXPECT_EQ(count, client.stop_after > 0 ? std::min(client.stop_after, most) : most);
    }
    EXPECT_EQ(client.usage.prompt_tokens, request.prompt.size());
    EXPECT_LT(client.usage.cached_tokens, scoring ? 1 : request.prompt.size());
    EXPECT_EQ(client.usage.completion_tokens, scoring ? 0 : count);
    EXPECT_LE(client.usage.accepted_draft_tokens, std::min(client.usage.draft_tokens, count));
    if (!scoring) {
      Tokens expected = request.prompt;
      for (int i = 0; i < count; ++i) {
        const int32_t token = runner.pick(expected, request.steering.settings.seed);
        const bool filtered = client.guiding(i) && !Client::AllowedAt(i).empty();
        expected.push_back(filtered ? Client::AllowedAt(i)[token % 2] : token);
      }
      EXPECT_EQ(Join(request.prompt, client.tokens), expected);
      return;
    }
    for (int i = 0; i < count; ++i) {
      const float expected =
          HashedLogprob(std::span(request.prompt).first(i + 1), request.prompt[i + 1]);
      ASSERT_EQ(client.logprobs[i], expected);
    }
  }

  size_t checked_ = 0;  // clients
};

}  // namespace bitsift::engine
