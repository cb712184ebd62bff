#include "tests/server/engine/fake_runner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "kernels/random.h"
#include "server/engine/cache/page_pool.h"

namespace bitsift {
namespace {

uint64_t Hash(std::span<const int32_t> tokens, uint64_t hash) {
  for (const int32_t token : tokens) hash = RandomBits(hash, token);
  return hash;
}

// Calls `visit(run, its tokens, its page table)` for each run.
template <typename Visit>
void ForEachRun(const StepPlan& plan, Visit visit) {
  std::span tokens(plan.tokens);
  std::span pages(plan.pages);
  for (const StepPlan::Run& run : plan.runs) {
    const size_t page_count = PagesFor(run.position + run.length);
    ASSERT_LE(run.length, tokens.size());
    ASSERT_LE(page_count, pages.size());
    visit(run, tokens.first(run.length), pages.first(page_count));
    tokens = tokens.subspan(run.length);
    pages = pages.subspan(page_count);
  }
  EXPECT_TRUE(tokens.empty() && pages.empty());
}

// Whether `plan` uses `page`, other than as the last of a run that ends at `position`.
bool UsedByAnother(const StepPlan& plan, int32_t page, int position) {
  bool used = false;
  ForEachRun(plan, [&](const StepPlan::Run& run, auto, std::span<const int32_t> pages) {
    const bool continued = run.position + run.length == position && pages.back() == page;
    used = used || (!continued && std::ranges::count(pages, page) > 0);
  });
  return used;
}

}  // namespace

int32_t HashedToken(std::span<const int32_t> history, uint64_t seed) {
  return static_cast<int32_t>(Hash(history, seed) % kFakeLimits.vocabulary);
}

float HashedLogprob(std::span<const int32_t> history, int32_t token) {
  return -RandomUnit(Hash(history, 0), token);
}

Tokens HashedReply(Tokens prompt, uint64_t seed, int length) {
  for (int i = 0; i < length; ++i) prompt.push_back(HashedToken(prompt, seed));
  return {prompt.end() - length, prompt.end()};
}

Tokens RandomTokens(uint64_t seed, int length) { return HashedReply({0}, seed, length); }

FakeRunner::FakeRunner(const StepLimits& limits)
    : limits_(limits), slots_(static_cast<size_t>(limits.pages) * kPageTokens) {}

void FakeRunner::Submit(const StepPlan& plan) {
  CheckPlan(plan);
  queue_.push_back(plan);
}

absl::StatusOr<std::span<const SampleResult>> FakeRunner::Collect() {
  if (before_step) RETURN_IF_ERROR(before_step(steps_++));
  StepPlan plan = std::move(queue_.at(0));
  queue_.pop_front();
  for (int32_t& token : plan.tokens) {
    if (token < 0) token = std::max(results_.at(-1 - token).token, 0);
  }

  results_.assign(plan.samples.size(), {});
  ForEachRun(plan, [&](const StepPlan::Run& run, auto tokens, auto pages) {
    const Tokens history = Run(run, tokens, pages);
    for (size_t row = 0; row < plan.samples.size(); ++row) {
      const int64_t offset = &plan.tokens.at(plan.sample_tokens.at(row)) - tokens.data();
      if (offset < 0 || offset >= run.length) continue;
      const auto seen = std::span(history).first(run.position + offset + 1);
      const SampleRequest& request = plan.samples[row];
      const int32_t token = request.forced_token != kNoToken ? request.forced_token
                                                             : pick(seen, request.settings.seed);
      results_[row] = {token, request.want_logprob ? HashedLogprob(seen, token) : 0};
    }
  });
  return std::span<const SampleResult>(results_);
}

void FakeRunner::CheckPlan(const StepPlan& plan) const {
  EXPECT_LT(steps_in_flight(), limits_.asynchronous ? kMaxStepsInFlight : 1);
  EXPECT_FALSE(plan.tokens.empty());
  EXPECT_LE(plan.tokens.size(), limits_.tokens);
  EXPECT_LE(plan.runs.size(), limits_.sequences);
  EXPECT_EQ(plan.samples.size(), plan.sample_tokens.size());
  ForEachRun(plan, [&](const StepPlan::Run& run, auto, std::span<const int32_t> pages) {
    EXPECT_GT(run.length, 0);
    EXPECT_LE(run.position + run.length, limits_.context);
    if (run.short_rope) {
      EXPECT_LE(run.position + run.length, limits_.short_context);
    }
    for (const int32_t written : pages.subspan(run.position / kPageTokens)) {
      EXPECT_EQ(std::ranges::count(plan.pages, written), 1) << "page " << written << " is shared";
      for (const StepPlan& earlier : queue_) {
        EXPECT_FALSE(UsedByAnother(earlier, written, run.position)) << "page " << written;
      }
    }
  });
}

Tokens FakeRunner::Run(const StepPlan::Run& run, std::span<const int32_t> tokens,
                       std::span<const int32_t> pages) {
  Tokens history;
  uint64_t hash = run.short_rope ? 1 : 0;
  int stale_slots = 0;
  for (int position = 0; position < run.position + run.length; ++position) {
    Slot& slot = slots_.at(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
    if (position >= run.position) slot = {tokens[position - run.position], hash};
    stale_slots += slot.prefix_hash == hash ? 0 : 1;
    hash = RandomBits(hash, slot.token);
    history.push_back(slot.token);
  }
  EXPECT_EQ(stale_slots, 0) << "slots that were computed after another prefix";
  return history;
}

}  // namespace bitsift
