// Threads that submit, cancel, abandon and replace at random, for ThreadSanitizer to watch.
#include <atomic>
#include <random>
#include <thread>

#include "absl/time/clock.h"
#include "server/serving/models/model_registry.h"
#include "tests/server/engine/fake_runner.h"
#include "tests/testing.h"

// Debian's Abseil drops a status's references in code that ThreadSanitizer cannot see, so freeing
// one would look like a race with its last reader. This takes that code's place.
#if defined(__SANITIZE_THREAD__) && ABSL_LTS_RELEASE_VERSION == 20220623
void absl::Status::UnrefNonInlined(uintptr_t rep) {
  auto* const shared = RepToPointer(rep);
  if (shared->ref.fetch_sub(1, std::memory_order_acq_rel) == 1) delete shared;
}
#endif

namespace bitsift::engine {
namespace {

void AskAtRandom(const serving::ModelRegistry& models, std::mt19937& random) {
  Tokens prompt = RandomTokens(random() % 4, 1 + random() % 60);
  const int length = 1 + random() % 40;
  Request request = {.input = prompt, .max_tokens = length, .sampling = {.seed = random()}};
  request.tenant[0] = random() % 2;
  request.account = random() % 3;
  request.priority = random() % 2;
  const unsigned ending = random() % 5;
  if (ending == 0) request.deadline = absl::Now() + absl::Microseconds(random() % 2000);
  const std::string name(1, "abc"[random() % 3]);
  ASSERT_OK_AND_ASSIGN(Reply reply, models.Find(name).value()->engine().Submit(request));
  if (ending == 1) return;
  if (ending == 2) {
    const Output first = reply.Wait();
    reply.Cancel();
    EXPECT_EQ(first.token_ids, HashedReply(prompt, *request.sampling.seed, first.token_ids.size()));
    return;
  }
  const Output output = reply.WaitUntilFinished();
  if (ending == 0 && absl::IsDeadlineExceeded(output.status)) return;
  EXPECT_OK(output.status);
  EXPECT_EQ(output.token_ids, HashedReply(prompt, *request.sampling.seed, length));
}

TEST(EngineSoakTest, EveryEndingLeavesEveryPageFreeOrEvictable) {
  constexpr int kCallers = 8;
  constexpr int kRequestsEach = 250;
  const EngineOptions options = {.max_queue = kCallers * kRequestsEach,
                                 .speculation = {.draft_tokens = 3}};
  serving::ModelRegistry models;
  const auto install = [&](const char* name, bool asynchronous) {
    model::StepLimits limits = kFakeLimits;
    if (name[0] == 'b') limits.groups.push_back({.window = 24});
    // A hybrid, which is never replaced, so that no state can be lost with its engine.
    if (name[0] == 'c') limits.groups.push_back({.recurrent_pages = 3});
    // Few enough pages for preemptions.
    limits = WithPages(limits, model::PagesForContext(limits.groups, limits.context));
    limits.asynchronous = asynchronous;
    limits.drafts = 8;
    limits.longest_draft = 3;
    auto model = std::make_unique<FakeModel>(limits);
    // It is right whenever the seed is even.
    model->runner().AddDrafter(limits).pick = [](std::span<const int32_t> history, uint64_t seed) {
      return HashedToken(history, seed & ~uint64_t{1});
    };
    EXPECT_OK(models.Install(
        std::make_unique<serving::ServedModel>(name, std::move(model), std::nullopt, options)));
    models.FreeRetired();
  };
  install("a", false);
  install("b", false);
  install("c", true);

  std::atomic<int> asked = 0;
  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (int seed = 0; seed < kCallers; ++seed) {
    callers.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int i = 0; i < kRequestsEach; ++i, ++asked) AskAtRandom(models, random);
    });
  }
  for (int round = 1; round < 10; ++round) {
    while (asked < round * kCallers * kRequestsEach / 10) {
      for (const auto& model : models.List()) EXPECT_GE(model->engine().stats().waiting, 0);
      absl::SleepFor(absl::Milliseconds(1));
    }
    install("b", round % 2 == 1);
  }
  callers.clear();

  for (const auto& model : models.List()) {
    // Not Drain, which frees pages whether or not requests have.
    const absl::Time limit = absl::Now() + absl::Seconds(60);
    const auto held = [&] {
      const EngineStats stats = model->engine().stats();
      return stats.running + stats.waiting + stats.used_pages + stats.used_draft_pages;
    };
    while (held() > 0 && absl::Now() < limit) absl::SleepFor(absl::Milliseconds(1));
    EXPECT_EQ(held(), 0);
    if (model->name() == "a") {
      EXPECT_GT(model->engine().stats().accepted_draft_tokens, 0);
    }
  }
}

}  // namespace
}  // namespace bitsift::engine
