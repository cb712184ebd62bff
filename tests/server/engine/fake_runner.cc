#include "tests/server/engine/fake_runner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <utility>

#include "base/check.h"
#include "base/status.h"
#include "kernels/random.h"

namespace bitsift::engine {
namespace {

uint64_t Hash(std::span<const int32_t> tokens, uint64_t hash) {
  for (const int32_t token : tokens) hash = RandomBits(hash, token);
  return hash;
}

// Removes the first `count` elements of `rest`, and returns them.
template <typename T>
std::span<const T> TakeFirst(std::span<const T>& rest, size_t count) {
  CHECK(count <= rest.size());
  return std::exchange(rest, rest.subspan(count)).first(count);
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

// These ignore the first token, which an MTP head does not see.
int32_t RepeatingToken(std::span<const int32_t> history, uint64_t seed) {
  const uint64_t hash = Hash(history.subspan(1), seed);
  for (size_t i = history.size() - 1; i > 1 && hash % 8 != 0; --i) {
    if (history[i - 1] == history.back()) return history[i];
  }
  return static_cast<int32_t>(hash / 8 % 24);
}

int32_t GuessedToken(std::span<const int32_t> history, uint64_t seed) {
  return RepeatingToken(history, seed) + (Hash(history, ~seed) % 4 == 0 ? 1 : 0);
}

Tokens RandomTokens(uint64_t seed, int length) { return HashedReply({0}, seed, length); }

model::StepLimits WithPages(model::StepLimits limits, int64_t pages) {
  limits.pages = static_cast<int>(pages);
  limits.history_pages = static_cast<int>(
      model::HistoryPagesFor(limits.groups, pages, limits.context, limits.sequences));
  return limits;
}

// A run, with its parts of the plan's arrays.
struct FakeRunner::RunView {
  model::StepPlan::Run run;
  std::span<const int32_t> tokens;
  std::span<const int32_t> history_pages;
  std::vector<std::span<const int32_t>> pages;  // for each group
};

FakeRunner::FakeRunner(const model::StepLimits& limits)
    : limits_(limits),
      history_slots_(static_cast<size_t>(limits.history_pages) * kPageTokens),
      state_slots_(static_cast<size_t>(limits.pages) * kPageTokens) {}

FakeRunner& FakeRunner::AddDrafter(const model::StepLimits& limits) {
  drafter_ = std::make_unique<FakeRunner>(limits);
  drafter_->pick = GuessedToken;
  if (!limits.reads_hidden_states) return *drafter_;
  drafter_->hidden_states_ = hidden_states_ =
      std::make_shared<std::vector<uint64_t>>(history_slots_.size());
  drafter_->pick = [](std::span<const int32_t> history, uint64_t seed) {
    Tokens whole = {0};
    whole.insert(whole.end(), history.begin(), history.end());
    return GuessedToken(whole, seed);
  };
  return *drafter_;
}

void FakeRunner::ExchangeHiddenStates(const model::StepPlan& plan, const RunView& view,
                                      size_t first_token, std::span<const int32_t> history) {
  for (int i = 0; i < view.run.length; ++i) {
    const int position = view.run.position + i;
    if (limits_.reads_hidden_states) {
      EXPECT_EQ(hidden_states_->at(plan.hidden_slots.at(first_token + i)),
                Hash(history.first(position), 0))
          << "the hidden state of position " << position;
    } else {
      hidden_states_->at(model::HistorySlot(view.history_pages, position)) =
          Hash(history.subspan(1, position), 0);
    }
  }
}

// Steps run in order, so running each at once gives what a device would.
void FakeRunner::Submit(const model::StepPlan& plan) {
  Tokens tokens = plan.tokens;
  for (int32_t& token : tokens) {
    if (token < 0) token = std::max(last_samples_.at(PendingToken(token)).token, 0);
  }
  const std::vector<RunView> runs = SplitIntoRuns(plan, tokens);
  CheckLimits(plan, runs);
  CheckWritesAreUnshared(runs);

  last_samples_.clear();
  std::span samples(plan.samples);
  for (const RunView& view : runs) {
    const Tokens history = Run(view);
    if (hidden_states_)
      ExchangeHiddenStates(plan, view, view.tokens.data() - tokens.data(), history);
    for (const model::StepPlan::Sample& sample : TakeFirst(samples, view.run.samples)) {
      const int64_t offset = &tokens.at(sample.token) - view.tokens.data();
      CHECK(offset >= 0 && offset < view.run.length);
      const auto seen = std::span(history).first(view.run.position + offset + 1);
      if (sample.hidden_slot != kNoRow) hidden_states_->at(sample.hidden_slot) = Hash(seen, 0);
      int32_t token = sample.forced_token;
      if (token == kNoToken) {
        token = pick(seen, sample.steering->settings.seed);
        const std::span<const int32_t> listed = sample.filter.listed;
        if (!listed.empty()) token = listed[token % listed.size()];
      }
      last_samples_.push_back(
          {token, sample.steering->wants_logprob ? HashedLogprob(seen, token) : 0});
    }
  }
  queue_.emplace_back().Reset(plan);
  std::ranges::copy(last_samples_, queue_.back().samples().begin());
}

absl::StatusOr<std::span<const model::RunResult>> FakeRunner::Collect() {
  if (before_step) RETURN_IF_ERROR(before_step(steps_++));
  collected_ = std::move(queue_.at(0));
  queue_.pop_front();
  return collected_.runs();
}

std::vector<FakeRunner::RunView> FakeRunner::SplitIntoRuns(const model::StepPlan& plan,
                                                           const Tokens& tokens) const {
  CHECK(plan.pages.size() == limits_.groups.size());
  RunView rest = {{}, tokens, plan.history_pages, {plan.pages.begin(), plan.pages.end()}};
  std::vector<RunView> runs;
  for (const model::StepPlan::Run& run : plan.runs) {
    RunView view = {run, TakeFirst(rest.tokens, run.length),
                    TakeFirst(rest.history_pages, model::PagesFor(run.end()))};
    for (size_t group = 0; group < limits_.groups.size(); ++group) {
      view.pages.push_back(
          TakeFirst(rest.pages[group], limits_.groups[group].TablePages(run.position, run.end())));
    }
    runs.push_back(std::move(view));
  }
  EXPECT_TRUE(rest.tokens.empty() && rest.history_pages.empty());
  for (const std::span<const int32_t> table : rest.pages) EXPECT_TRUE(table.empty());
  return runs;
}

void FakeRunner::CheckLimits(const model::StepPlan& plan, std::span<const RunView> runs) const {
  EXPECT_LT(steps_in_flight(), limits_.asynchronous ? kMaxStepsInFlight : 1);
  EXPECT_FALSE(plan.tokens.empty());
  EXPECT_LE(plan.tokens.size(), limits_.tokens);
  EXPECT_LE(runs.size(), limits_.sequences);
  int drafts = 0;
  for (const RunView& view : runs) {
    drafts += view.run.drafts;
    EXPECT_LE(drafts, limits_.drafts);
    EXPECT_LE(view.run.drafts, limits_.longest_draft);
    EXPECT_GT(view.run.length, 0);
    EXPECT_LE(view.run.end(), view.run.short_rope ? limits_.short_context : limits_.context);
  }
}

void FakeRunner::CheckWritesAreUnshared(std::span<const RunView> runs) const {
  struct Uses {
    void Add(std::span<const int32_t> table, const model::StepPlan::Run& run) {
      for (const int32_t page : table) ++counts.at(page);
      const auto last = table.last(model::PagesFor(run.end()) - run.position / kPageTokens);
      written.insert(written.end(), last.begin(), last.end());
    }

    void AddState(std::span<const int32_t> before, std::span<const int32_t> after) {
      for (const int32_t page : after) ++counts.at(page);
      written.insert(written.end(), after.begin(), after.end());
      if (std::ranges::equal(before, after)) return;
      for (const int32_t page : before) ++counts.at(page);
    }

    std::vector<int> counts;
    std::vector<int32_t> written;
  };
  Uses history = {std::vector<int>(limits_.history_pages)};
  Uses state = {std::vector<int>(limits_.pages)};
  for (const RunView& view : runs) {
    history.Add(view.history_pages, view.run);
    for (int group = 0; group < model::PagedGroups(limits_.groups); ++group)
      state.Add(view.pages[group], view.run);
    if (const int pages = model::RecurrentPages(limits_.groups); pages > 0)
      state.AddState(view.pages.back().first(pages), view.pages.back().last(pages));
  }
  for (const Uses* uses : {&history, &state}) {
    for (const int32_t page : uses->written)
      EXPECT_EQ(uses->counts[page], 1) << "page " << page << " is written, and shared";
  }
}

// Each page of a state holds the hash of all the tokens that the state has taken in.
void FakeRunner::AdvanceState(const RunView& view, std::span<const uint64_t> hashes) {
  const std::span<const int32_t> table = view.pages.back();
  const auto slots = [&](int32_t page) {
    return std::span(state_slots_).subspan(size_t{1} * page * kPageTokens, kPageTokens);
  };
  const size_t pages = table.size() / 2;
  for (size_t i = 0; i < pages && view.run.position > 0; ++i) {
    EXPECT_EQ(std::ranges::count(slots(table[i]), ~hashes[view.run.position - 1] + i), kPageTokens)
        << "the state is not that of position " << view.run.position;
  }
  for (size_t i = 0; i < pages; ++i) std::ranges::fill(slots(table[pages + i]), ~hashes.back() + i);
}

Tokens FakeRunner::Run(const RunView& view) {
  const model::StepPlan::Run& run = view.run;
  Tokens history(run.end());
  std::vector<uint64_t> hashes(run.end());
  uint64_t hash = (run.short_rope ? 1 : 0) + (run.precision == Precision::kCoarse ? 2 : 0);
  int stale_slots = 0;
  for (int position = 0; position < run.end(); ++position) {
    const int32_t page = view.history_pages[position / kPageTokens];
    HistorySlot& slot = history_slots_[page * kPageTokens + position % kPageTokens];
    if (position >= run.position) slot = {view.tokens[position - run.position], hash};
    stale_slots += slot.prefix_hash == hash ? 0 : 1;
    hashes[position] = hash = RandomBits(hash, slot.token);
    history[position] = slot.token;
  }
  EXPECT_EQ(stale_slots, 0) << "history slots that were written after another prefix";

  for (int group = 0; group < model::PagedGroups(limits_.groups); ++group) {
    const int window = limits_.groups[group].window;
    const int first_seen = window == 0 ? 0 : std::max(run.position + 1 - window, 0);
    stale_slots = 0;
    for (int position = first_seen; position < run.end(); ++position) {
      const int32_t page = view.pages[group][position / kPageTokens - first_seen / kPageTokens];
      uint64_t& slot = state_slots_[page * kPageTokens + position % kPageTokens];
      if (position >= run.position) slot = hashes[position] + group;
      stale_slots += slot == hashes[position] + group ? 0 : 1;
    }
    EXPECT_EQ(stale_slots, 0) << "slots of group " << group << " that hold other state";
  }
  if (model::RecurrentPages(limits_.groups) > 0) AdvanceState(view, hashes);
  return history;
}

}  // namespace bitsift::engine
