#include "server/engine/schedule/scheduler.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/check.h"
#include "server/engine/schedule/admission.h"

namespace bitsift::engine {
namespace {

// About as many tokens as double the time of a step: a GPU has far more arithmetic for each byte.
constexpr int kIdleTokensOfCpu = 8;
constexpr int kIdleTokensOfGpu = 64;

// Each attempt to admit a sequence looks up its whole prompt, and is repeated before every step.
constexpr int kMostBlockedAccounts = 8;

using Owned = std::vector<std::unique_ptr<Sequence>>;

void MoveSequence(const Sequence& sequence, Owned& from, Owned& to) {
  const auto place = std::ranges::find(from, &sequence, &std::unique_ptr<Sequence>::get);
  to.push_back(std::move(*place));
  from.erase(place);
}

}  // namespace

Scheduler::Scheduler(const model::StepLimits& limits, SpeculationOptions speculation,
                     std::optional<DraftSteps> draft_steps)
    : limits_(limits),
      cache_(limits),
      speculator_(limits, speculation, std::move(draft_steps)),
      shares_(limits.asynchronous ? kIdleTokensOfGpu : kIdleTokensOfCpu) {}

void Scheduler::Add(TokenizedRequest request, SequenceListener& listener) {
  std::shared_ptr<Share> share = shares_.Join(request.account);
  waiting_.push_back(std::make_unique<Sequence>(
      std::move(request), listener, cache_, limits_.short_context, std::move(share), ++arrivals_));
}

const model::StepPlan* Scheduler::Plan(absl::Time now) {
  DCHECK(steps_in_flight() < model::StepRunner::kMaxStepsInFlight);
  for (const auto& sequence : running_) sequence->Poll(now);
  for (const auto& sequence : waiting_) sequence->Poll(now);
  RemoveEnded();
  if (AwaitsGuidedRuns() || AwaitsDrafts()) return nullptr;
  // Before any page is taken, so that what has left one sequence's window is still there for
  // others.
  for (const auto& sequence : running_) sequence->Commit();
  for (const auto& sequence : running_) sequence->SkipCached();
  if (!GrowRunning() || !AdmitWaiting()) return nullptr;

  // A stream that waits for its mask, or sits this step out, would stand still as well. So would
  // another account's request that came during the step.
  const bool stalls_others =
      !limits_.asynchronous &&
      (shares_.IsShared(now) || std::ranges::any_of(running_, &Sequence::streams));
  const int most_prompt_tokens = stalls_others ? kPromptTokensBesideDecodes : limits_.tokens;
  CountShares();
  const FairShares::StepKind kind =
      shares_.ChooseStep(now, most_prompt_tokens, /*may_wait=*/!limits_.asynchronous);
  if (kind == FairShares::StepKind::kNoneYet) return nullptr;

  plan_.Clear(limits_.groups.size());
  const int decoded_tokens = SortRunning();
  Step& step = StepAt(planned_steps_);
  step.sequences.clear();
  step.has_prompts = !chunks_.empty();
  step.has_drafts = false;
  step.catches_up = kind == FairShares::StepKind::kCatchUp;
  // Prompts fill a step with tokens that are certain to count.
  if (!step.has_prompts && steps_in_flight() == 0) Speculate(decoded_tokens);
  for (Sequence* const sequence : decoding_) PlanRun(*sequence, sequence->runnable());

  PlanPrompts(std::min(limits_.tokens - decoded_tokens, most_prompt_tokens));
  if (plan_.runs.empty()) return nullptr;
  step.tokens = static_cast<int>(plan_.tokens.size());
  ++planned_steps_;
  return &plan_;
}

void Scheduler::Complete(std::span<const model::RunResult> results, absl::Duration took) {
  const Step& step = StepAt(completed_steps_++);
  CHECK(results.size() == step.sequences.size());
  for (size_t i = 0; i < results.size(); ++i) step.sequences[i]->CompleteRun(results[i]);
  if (step.has_prompts) {
    speculator_.RecordPromptStep();
  } else {
    speculator_.RecordStep(static_cast<int>(results.size()), step.tokens, took);
  }
  shares_.RecordStep(step.catches_up, step.tokens, took);
  RemoveEnded();
}

void Scheduler::Abort(const absl::Status& status) {
  for (const auto& sequence : running_) sequence->End(status);
  for (const auto& sequence : waiting_) sequence->End(status);
  running_.clear();
  waiting_.clear();
  planned_steps_ = completed_steps_;
}

SchedulerStats Scheduler::stats() const {
  const auto ended = std::ranges::count_if(running_, &Sequence::ended);
  return {.running = static_cast<int>(std::ssize(running_) - ended),
          .waiting = static_cast<int>(waiting_.size()),
          .total_pages = limits_.pages,
          .used_pages = cache_.pool().used(),
          .cached_pages = cache_.pool().evictable(),
          .used_draft_pages = speculator_.used_draft_pages(),
          .steps = completed_steps_,
          .preemptions = preemptions_};
}

void Scheduler::RemoveEnded() {
  std::erase_if(running_, [this](const auto& one) {
    if (!one->ended() || one->in_flight()) return false;
    one->share().admission_turn = shares_.NextTurn();
    return true;
  });
  std::erase_if(waiting_, [](const auto& one) { return one->ended(); });
  shares_.DropUnused();
}

// A guided sequence sits out the step that is planned while its last one is in flight, since its
// filter depends on that step's token. Where most are guided, planning ahead would cost them
// more steps than it saves the others.
bool Scheduler::AwaitsGuidedRuns() const {
  const auto is_guided = [](const auto& sequence) { return sequence->guided(); };
  return steps_in_flight() > 0 &&
         2 * std::ranges::count_if(running_, is_guided) > std::ssize(running_);
}

// A draft follows tokens that the host has seen, and where a sequence stands after one is known
// only once it is verified. So no step is planned ahead of a verifying step, or in place of one.
bool Scheduler::AwaitsDrafts() {
  if (steps_in_flight() == 0 || limits_.drafts == 0) return false;
  if (StepAt(completed_steps_).has_drafts) return true;
  const int tokens = SortRunning();
  if (!chunks_.empty()) return false;
  const Speculator::Step step = BeginDrafts(tokens);
  return !step.drafts.empty() && speculator_.MayPay(step);
}

// Gives each sequence the pages for its next token, preempting others to find them. Returns
// false if that has to wait for the steps in flight, as a sequence in flight cannot be preempted.
bool Scheduler::GrowRunning() {
  PageCounts missing;
  for (const auto& sequence : running_) missing = missing + sequence->missing_pages();
  // A snapshot is not worth a wait or a preemption.
  for (size_t i = running_.size(); i > 0 && !cache_.HasRoomFor(missing); --i) {
    Sequence& sequence = *running_[i - 1];
    if (sequence.runnable() == 0) continue;
    missing = missing - sequence.missing_pages();
    sequence.ForgoSnapshot();
    missing = missing + sequence.missing_pages();
  }
  if (!cache_.HasRoomFor(missing) && steps_in_flight() > 0) return false;
  while (!cache_.HasRoomFor(missing)) {
    CountShares();
    Sequence& victim = ChooseToPreempt(running_);
    missing = missing - victim.missing_pages();
    Preempt(victim);
  }
  for (const auto& sequence : running_) sequence->TakePages(std::min(sequence->runnable(), 1));
  return true;
}

// Other accounts may pass a sequence that finds no room. They cannot starve it, since they make way
// once those that ran before them have ended. A claim covers a page of reply too, which keeps a
// newcomer from being preempted as soon as it has started. Returns false if a sequence that has to
// make way is in flight.
bool Scheduler::AdmitWaiting() {
  if (waiting_.empty()) return true;
  const Room room = {limits_.sequences,
                     int64_t{limits_.pages} * kPageTokens /
                         std::max<int64_t>(model::PagedGroups(limits_.groups), 1)};
  const auto is_full = [this] { return std::ssize(running_) == limits_.sequences; };
  const auto try_admit = [&](Sequence& candidate) {
    if (is_full()) return false;
    PageCounts claimed;
    for (const auto& sequence : running_) claimed = claimed + sequence->claimed_pages();
    return candidate.TryAdmit(claimed);
  };
  for (const auto& share : shares_.all()) share->is_blocked = false;
  int64_t first_blocked = 0;
  for (int blocked = 0; blocked < kMostBlockedAccounts;) {
    CountShares();
    Sequence* const candidate =
        NextToAdmit(waiting_, room, /*only_urgent=*/blocked > 0 && is_full());
    if (candidate == nullptr) break;
    bool is_admitted = try_admit(*candidate);
    while (!is_admitted) {
      Sequence* const victim = ChooseToDisplace(running_, *candidate, is_full());
      if (victim == nullptr) break;
      if (steps_in_flight() > 0) return false;
      Preempt(*victim);
      CountShares();
      is_admitted = try_admit(*candidate);
    }
    if (is_admitted) {
      candidate->share().admission_turn = shares_.NextTurn();
      candidate->set_passed(first_blocked);
      MoveSequence(*candidate, waiting_, running_);
    } else {
      candidate->share().is_blocked = true;
      if (blocked++ == 0) first_blocked = candidate->arrival();
    }
  }
  return true;
}

void Scheduler::Preempt(Sequence& sequence) {
  sequence.Preempt();
  MoveSequence(sequence, running_, waiting_);
  ++preemptions_;
}

void Scheduler::CountShares() {
  for (const auto& share : shares_.all()) {
    share->running = 0;
    share->held_tokens = 0;
    share->wanted_tokens = 0;
    share->can_run = false;
    share->last_priority = INT32_MIN;
  }
  for (const auto& sequence : running_) {
    if (sequence->ended()) continue;
    Share& share = sequence->share();
    const int runnable = sequence->runnable();
    ++share.running;
    share.last_priority = std::max(share.last_priority, sequence->priority());
    share.held_tokens += sequence->size();
    share.wanted_tokens += std::max(runnable, sequence->awaits_filter() ? 1 : 0);
    share.can_run = share.can_run || runnable > 0;
  }
}

// Divides the sequences that can run into `decoding_` and `chunks_`, and returns the tokens of the
// former. A replay decodes, unless the step has no room for it.
int Scheduler::SortRunning() {
  decoding_.clear();
  chunks_.clear();
  int tokens = 0;
  int spare = limits_.tokens - static_cast<int>(running_.size());
  for (const auto& sequence : running_) {
    const int length = sequence->runnable();
    if (length == 0 || sequence->share().sits_out) continue;
    if (length == 1 || (sequence->replays() && length - 1 <= spare)) {
      decoding_.push_back(sequence.get());
      tokens += length;
      spare -= length - 1;
    } else {
      chunks_.push_back({.sequence = sequence.get()});
    }
  }
  return tokens;
}

Speculator::Step Scheduler::BeginDrafts(int tokens) {
  const auto sequences = static_cast<int>(decoding_.size());
  drafting_.clear();
  drafts_.clear();
  if (sequences == 0 || speculator_.Budget(sequences, tokens) == 0) return {};
  for (Sequence* const sequence : decoding_) {
    Speculating* const draft = sequence->BeginDraft(speculator_);
    if (draft == nullptr) continue;
    drafting_.push_back(sequence);
    drafts_.push_back(draft);
  }
  return {sequences, tokens, drafts_};
}

void Scheduler::Speculate(int tokens) {
  const Speculator::Step step = BeginDrafts(tokens);
  if (step.drafts.empty()) return;
  speculator_.Propose(step);
  // No guess is worth a preemption, so drafts leave each sequence its next page.
  const int64_t sequences = std::ssize(running_);
  const PageCounts spare = {sequences, sequences * model::PagedGroups(limits_.groups)};
  for (Sequence* const sequence : drafting_) {
    if (sequence->AdoptDraft(spare) > 0) StepAt(planned_steps_).has_drafts = true;
  }
}

// Accounts take turns to give half the budget to their oldest prompt, so none can starve. The rest
// goes to those nearest their end, so a short prompt overtakes a long one, and equal ones finish
// one after the other. A chunk is cut to the pages that there are, since a window's claim covers
// only a short one.
void Scheduler::PlanPrompts(int budget) {
  if (chunks_.empty()) return;
  const auto extend = [&budget](Chunk& chunk, int most) {
    const int length = chunk.sequence->TakePages(chunk.length + std::min(chunk.rest(), most));
    const int added = length - std::exchange(chunk.length, length);
    budget -= added;
    chunk.sequence->share().prompt_tokens += added;
  };
  for (const auto& share : shares_.all()) {
    share->prompt_tokens = 0;
    share->prompt_priority = INT32_MAX;
  }
  for (const Chunk& chunk : chunks_) {
    int& priority = chunk.sequence->share().prompt_priority;
    priority = std::min(priority, chunk.sequence->priority());
  }
  const int half = (budget + 1) / 2;
  Chunk& oldest = *std::ranges::min_element(chunks_, {}, [](const Chunk& chunk) {
    const Sequence& sequence = *chunk.sequence;
    return std::tuple(sequence.share().prompt_turn, sequence.priority(), sequence.arrival());
  });
  oldest.sequence->share().prompt_turn = shares_.NextTurn();
  extend(oldest, half);
  std::ranges::sort(chunks_, {}, [](const Chunk& chunk) {
    const Sequence& sequence = *chunk.sequence;
    const bool yields = sequence.priority() > sequence.share().prompt_priority;
    return std::tuple(yields, chunk.rest(), sequence.arrival());
  });
  // An account gets more than half only of what no other wants.
  for (Chunk& chunk : chunks_)
    extend(chunk, std::min(budget, half - chunk.sequence->share().prompt_tokens));
  for (Chunk& chunk : chunks_) extend(chunk, budget);
  for (const Chunk& chunk : chunks_) {
    if (chunk.length > 0) PlanRun(*chunk.sequence, chunk.length);
  }
}

void Scheduler::PlanRun(Sequence& sequence, int length) {
  sequence.PlanRun(length, plan_);
  StepAt(planned_steps_).sequences.push_back(&sequence);
}

}  // namespace bitsift::engine
