#include "server/engine/schedule/scheduler.h"

#include <algorithm>
#include <utility>

namespace bitsift {

void Scheduler::Add(Job job, JobListener& listener) {
  waiting_.push_back(
      std::make_unique<Sequence>(std::move(job), listener, pool_, limits_.short_context));
}

const StepPlan* Scheduler::Plan(absl::Time now) {
  for (const auto& sequence : running_) sequence->Poll(now);
  for (const auto& sequence : waiting_) sequence->Poll(now);
  RemoveEnded();
  if (!GrowRunning()) return nullptr;
  AdmitWaiting();

  plan_.runs.clear();
  plan_.tokens.clear();
  plan_.pages.clear();
  plan_.sample_tokens.clear();
  plan_.samples.clear();
  StepAt(planned_steps_).runs.clear();
  chunks_.clear();
  for (const auto& sequence : running_) {
    if (sequence->runnable() > 1 && !sequence->in_flight()) sequence->SkipCached();
    if (sequence->runnable() > 1) {
      chunks_.push_back({.sequence = sequence.get(), .arrival = chunks_.size()});
    } else if (sequence->runnable() == 1) {
      PlanRun(*sequence, 1);
    }
  }

  const int decodes = static_cast<int>(plan_.runs.size());
  const int budget = limits_.tokens - decodes;
  const bool streams_would_stall = decodes > 0 && !limits_.asynchronous;
  PlanPrompts(streams_would_stall ? std::min(budget, kPromptTokensBesideDecodes) : budget);
  if (plan_.runs.empty()) return nullptr;
  ++planned_steps_;
  return &plan_;
}

void Scheduler::Complete(std::span<const SampleResult> samples,
                         std::span<const Alternatives> alternatives) {
  Step& step = StepAt(completed_steps_++);
  // The step planned ahead has the page tables from before any swap, so it inherits the duplicates.
  Step& last_reader = StepAt(planned_steps_ - 1);
  for (const Run& run : step.runs) {
    run.sequence->CompleteRun(run.end, samples.first(run.samples), alternatives,
                              last_reader.duplicates);
    samples = samples.subspan(run.samples);
    if (!alternatives.empty()) alternatives = alternatives.subspan(run.samples);
  }
  ReleaseDuplicates(step);
  RemoveEnded();
}

void Scheduler::Abort(const absl::Status& status) {
  for (const auto& sequence : running_) sequence->End(status);
  for (const auto& sequence : waiting_) sequence->End(status);
  running_.clear();
  waiting_.clear();
  for (Step& step : steps_) ReleaseDuplicates(step);
  planned_steps_ = completed_steps_;
}

SchedulerStats Scheduler::stats() const {
  const auto ended = std::ranges::count_if(running_, &Sequence::ended);
  return {.running = static_cast<int>(std::ssize(running_) - ended),
          .waiting = static_cast<int>(waiting_.size()),
          .total_pages = limits_.pages,
          .used_pages = pool_.used(),
          .cached_pages = pool_.cached(),
          .steps = completed_steps_,
          .preemptions = preemptions_};
}

void Scheduler::RemoveEnded() {
  std::erase_if(running_, [](const auto& one) { return one->ended() && !one->in_flight(); });
  std::erase_if(waiting_, [](const auto& one) { return one->ended(); });
}

// Gives a page to each sequence that has filled its last, preempting the youngest to find them.
// Returns false if that has to wait for the steps in flight, whose pages nobody may take.
bool Scheduler::GrowRunning() {
  int missing = 0;
  for (const auto& sequence : running_) missing += sequence->missing_pages();
  if (missing > pool_.available() && steps_in_flight() > 0) return false;
  while (missing > pool_.available()) {
    missing -= running_.back()->missing_pages();
    running_.back()->Preempt();
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    ++preemptions_;
  }
  for (const auto& sequence : running_) sequence->Grow();
  return true;
}

// Strictly in order, so that small jobs cannot starve a large one. Leaving each sequence a page to
// grow into keeps a newcomer from being preempted as soon as it has started.
void Scheduler::AdmitWaiting() {
  if (waiting_.empty()) return;
  int spare = 0;
  for (const auto& sequence : running_) spare += sequence->may_grow() ? 1 : 0;
  while (!waiting_.empty() && std::ssize(running_) < limits_.sequences &&
         waiting_.front()->TryAdmit(spare)) {
    spare += waiting_.front()->may_grow() ? 1 : 0;
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

// The oldest prompt has half the budget, so it cannot starve. The rest goes to those nearest their
// end, so a short prompt overtakes a long one, and equal ones finish one after the other.
void Scheduler::PlanPrompts(int budget) {
  const auto extend = [&budget](Chunk& chunk, int most) {
    const int tokens = std::min(chunk.rest(), most);
    chunk.length += tokens;
    budget -= tokens;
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
  const size_t samples_before = plan_.samples.size();
  sequence.PlanRun(length, plan_);
  StepAt(planned_steps_)
      .runs.push_back({.sequence = &sequence,
                       .end = plan_.runs.back().position + length,
                       .samples = static_cast<int>(plan_.samples.size() - samples_before)});
}

void Scheduler::ReleaseDuplicates(Step& step) {
  for (const PageId page : step.duplicates) pool_.Release(page);
  step.duplicates.clear();
}

}  // namespace bitsift
