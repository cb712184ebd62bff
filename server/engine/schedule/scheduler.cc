#include "server/engine/schedule/scheduler.h"

#include <algorithm>
#include <utility>

#include "base/check.h"

namespace bitsift::engine {

void Scheduler::Add(TokenizedRequest request, SequenceListener& listener) {
  waiting_.push_back(
      std::make_unique<Sequence>(std::move(request), listener, cache_, limits_.short_context));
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
  if (!GrowRunning()) return nullptr;
  AdmitWaiting();

  plan_.Clear(limits_.groups.size());
  const int decoded_tokens = SortRunning();
  Step& step = StepAt(planned_steps_);
  step.sequences.clear();
  step.has_prompts = !chunks_.empty();
  step.has_drafts = false;
  // Prompts fill a step with tokens that are certain to count.
  if (!step.has_prompts && steps_in_flight() == 0) Speculate(decoded_tokens);
  for (Sequence* const sequence : decoding_) PlanRun(*sequence, sequence->runnable());

  const int budget = limits_.tokens - decoded_tokens;
  const bool streams_would_stall = decoded_tokens > 0 && !limits_.asynchronous;
  PlanPrompts(streams_would_stall ? std::min(budget, kPromptTokensBesideDecodes) : budget);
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
  std::erase_if(running_, [](const auto& one) { return one->ended() && !one->in_flight(); });
  std::erase_if(waiting_, [](const auto& one) { return one->ended(); });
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

// Gives each sequence the pages for its next token, preempting the youngest to find them. Returns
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
    missing = missing - running_.back()->missing_pages();
    running_.back()->Preempt();
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    ++preemptions_;
  }
  for (const auto& sequence : running_) sequence->TakePages(std::min(sequence->runnable(), 1));
  return true;
}

// Strictly in order, so that small requests cannot starve a large one. A claim covers a page of
// reply too, which keeps a newcomer from being preempted as soon as it has started.
void Scheduler::AdmitWaiting() {
  if (waiting_.empty()) return;
  PageCounts claimed;
  for (const auto& sequence : running_) claimed = claimed + sequence->claimed_pages();
  while (!waiting_.empty() && std::ssize(running_) < limits_.sequences &&
         waiting_.front()->TryAdmit(claimed)) {
    claimed = claimed + waiting_.front()->claimed_pages();
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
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
    if (length == 0) continue;
    if (length == 1 || (sequence->replays() && length - 1 <= spare)) {
      decoding_.push_back(sequence.get());
      tokens += length;
      spare -= length - 1;
    } else {
      chunks_.push_back({.sequence = sequence.get(), .arrival = chunks_.size()});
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

// The oldest prompt has half the budget, so it cannot starve. The rest goes to those nearest their
// end, so a short prompt overtakes a long one, and equal ones finish one after the other. A chunk
// is cut to the pages that there are, since a window's claim covers only a short one.
void Scheduler::PlanPrompts(int budget) {
  const auto extend = [&budget](Chunk& chunk, int most) {
    const int length = chunk.sequence->TakePages(chunk.length + std::min(chunk.rest(), most));
    budget -= length - std::exchange(chunk.length, length);
  };
  if (chunks_.empty()) return;
  extend(chunks_.front(), (budget + 1) / 2);
  std::ranges::sort(chunks_, {},
                    [](const Chunk& chunk) { return std::pair(chunk.rest(), chunk.arrival); });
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
