#include "server/engine/draft/speculator.h"

#include <algorithm>
#include <utility>

#include "server/model/run/decode_buckets.h"

namespace bitsift::engine {
namespace {

// Drafts must promise this much more than a plain step, since both estimates are rough.
constexpr double kLeastGain = 1.03;

// No guess that is less likely pays for its place in a step.
constexpr double kLeastChance = 0.04;

// A draft model takes in a prompt only if the reply is to have a token for each this many of its.
constexpr int kMostBacklogForAToken = 32;

// An idle draft runner's cost is not measured. It counts for less as it ages, down to a half after
// this many steps, so that one slow spell does not retire the runner for good.
constexpr int kStepsToHalveCost = 1024;

}  // namespace

Speculator::Speculator(const model::StepLimits& limits, SpeculationOptions options,
                       std::optional<DraftSteps> steps)
    : limits_(limits),
      options_(options),
      costs_(limits.asynchronous),
      steps_(std::move(steps)),
      model_costs_(limits.asynchronous) {
  if (steps_) model_.emplace(steps_->limits);
}

std::unique_ptr<Speculating> Speculator::Start(const Holding& holding,
                                               const model::Steering& steering) {
  auto started = std::make_unique<Speculating>(options_.ngrams);
  if (model_) started->follower.emplace(*model_, started->draft, holding, steering);
  return started;
}

int Speculator::longest_draft() const {
  return fixed() ? std::min(options_.draft_tokens, limits_.longest_draft) : limits_.longest_draft;
}

int Speculator::Budget(int sequences, int tokens) const {
  int budget = std::min(limits_.drafts, limits_.tokens - tokens);
  while (limits_.asynchronous && budget > 0 &&
         !model::HasVerifyingGraph({sequences, tokens + budget}, limits_)) {
    --budget;
  }
  return std::max(budget, 0);
}

void Speculator::Propose(const Step& step) {
  const double spent = model_ ? AskModel(step) : 0;
  AddFreeGuesses(step, /*only_strong=*/false);
  ListProspects(step);
  Cut(step, Choose(step, spent));
}

bool Speculator::MayPay(const Step& step) {
  if (model_) {
    ChooseAsked(step, 0);
    if (!asked_.empty()) return true;
    for (Speculating* one : step.drafts) one->draft.NoteModelUnused();
    idle_steps_ = std::min(idle_steps_ + 1, kStepsToHalveCost);
  }
  AddFreeGuesses(step, /*only_strong=*/false);
  ListProspects(step);
  return Choose(step, 0).guesses > 0;
}

// A strong guess is one that the draft model would not be expected to better.
void Speculator::AddFreeGuesses(const Step& step, bool only_strong) const {
  for (Speculating* one : step.drafts)
    one->draft.AddFreeGuesses(only_strong ? one->draft.model_rate() : 0,
                              fixed() ? 0 : kLeastChance);
}

// The guess at `index` is the first wrong one with the chance that it takes off the draft's.
Speculator::Prospect Speculator::ProspectOf(const Speculating& one, int index, double chance) {
  if (one.replayed_on_miss == 0) return {chance};
  const double before = index == 0 ? 1 : one.draft.chances()[index - 1];
  return {chance, (before - chance) * (one.replayed_on_miss + index)};
}

void Speculator::ListProspects(const Step& step) {
  prospects_.clear();
  for (const Speculating* one : step.drafts) {
    for (int i = 0; i < one->draft.size(); ++i)
      prospects_.push_back(ProspectOf(*one, i, one->draft.chances()[i]));
  }
}

int Speculator::PaddedTokens(int sequences, int tokens) const {
  return limits_.asynchronous ? model::BucketOf({sequences, tokens}, limits_).tokens : tokens;
}

void Speculator::RecordStep(int sequences, int tokens, absl::Duration took) {
  costs_.Record(sequences, PaddedTokens(sequences, tokens), took);
}

// Each accepted guess is one more token, so a step is expected to give the sum of the chances. It
// is charged for the replays that it may cause as if they were its own.
Speculator::Choice Speculator::Choose(const Step& step, double spent) {
  std::ranges::sort(prospects_, std::greater(), &Prospect::chance);
  const int most =
      std::min(Budget(step.sequences, step.tokens), static_cast<int>(prospects_.size()));
  double tokens = step.sequences;
  double replayed = 0;
  const auto rate_with = [&](int guesses) {
    return tokens /
           (costs_.Seconds(PaddedTokens(step.sequences, step.tokens + guesses) + replayed) + spent);
  };
  Choice best = {.tokens_per_second = kLeastGain * rate_with(0)};
  for (int guesses = 1; guesses <= most; ++guesses) {
    const Prospect& last = prospects_[guesses - 1];
    tokens += last.chance;
    replayed += last.replayed;
    const double rate = rate_with(guesses);
    if (fixed() || rate > best.tokens_per_second) best = {guesses, last.chance, rate};
  }
  return best;
}

double Speculator::DraftStepSeconds(int tokens) const {
  if (!measured()) return 0;
  return model_costs_.Seconds(tokens) * (1 - 0.5 * idle_steps_ / kStepsToHalveCost);
}

void Speculator::ChooseAsked(const Step& step, double spent) {
  const auto next_chance = [](const Speculating* one) {
    return one->draft.chance() * one->draft.model_rate();
  };
  asked_.clear();
  able_.clear();
  int tokens = 0;
  for (Speculating* one : step.drafts) {
    const DraftModel::Follower& follower = *one->follower;
    if (!follower.CanGuess()) continue;
    if (!fixed() && follower.backlog() / kMostBacklogForAToken > one->tokens_to_come) continue;
    able_.push_back(one);
    // A longer backlog is paid for once, by all the later drafts.
    tokens += follower.backlog() > kLongestShortRun ? 1 : follower.backlog();
  }
  if (able_.empty()) return;

  ListProspects(step);
  const Choice without = Choose(step, spent);
  for (const Speculating* one : able_)
    prospects_.push_back(ProspectOf(*one, one->draft.size(), next_chance(one)));
  const Choice with = Choose(step, spent + DraftStepSeconds(tokens));
  if (with.guesses == 0 || (!fixed() && with.tokens_per_second <= without.tokens_per_second))
    return;
  for (Speculating* one : able_) {
    if (next_chance(one) >= with.least_chance) asked_.push_back(&*one->follower);
  }
}

double Speculator::AskModel(const Step& step) {
  idle_steps_ = std::min(idle_steps_ + 1, kStepsToHalveCost);
  for (Speculating* one : step.drafts) one->follower->SkipCached();
  // One chunk of backlog for each step of the model, so that no stream stands still for long. The
  // first few have a single token, which shows whether the runner is worth reading a prompt with.
  int backlog_tokens = fixed() || measured() ? steps_->limits.tokens : 1;
  double spent = 0;
  while (true) {
    AddFreeGuesses(step, /*only_strong=*/true);
    ChooseAsked(step, spent);
    const model::StepPlan* plan = model_->Plan(asked_, std::exchange(backlog_tokens, 0));
    if (plan == nullptr) break;
    // The device is the model's too, whose next step will report a failure.
    const absl::StatusOr<DraftSteps::Outcome> outcome = steps_->run(*plan);
    if (!outcome.ok()) break;
    const auto runs = static_cast<int>(plan->runs.size());
    const auto tokens = static_cast<int>(plan->tokens.size());
    idle_steps_ = 0;
    const bool catches_up = tokens > runs * kPageTokens;
    if (!catches_up) model_costs_.Record(runs, tokens, outcome->took);
    spent += DraftStepSeconds(catches_up ? runs : tokens);
    model_->Complete(outcome->results);
  }
  for (Speculating* one : step.drafts) one->follower->Settle();
  return spent;
}

void Speculator::Cut(const Step& step, const Choice& choice) {
  // Guesses that are exactly as likely as the least one share what the likelier ones leave.
  auto ties = std::ranges::count(std::span(prospects_).first(choice.guesses), choice.least_chance,
                                 &Prospect::chance);
  for (Speculating* one : step.drafts) {
    int kept = 0;
    for (const double chance : one->draft.chances()) {
      if (chance < choice.least_chance || (chance == choice.least_chance && ties-- <= 0)) break;
      ++kept;
    }
    one->draft.Cut(kept);
  }
}

}  // namespace bitsift::engine
