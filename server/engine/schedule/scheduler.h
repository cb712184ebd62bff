#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/engine/cache/state_cache.h"
#include "server/engine/draft/speculator.h"
#include "server/engine/request/tokenized_request.h"
#include "server/engine/schedule/fair_share.h"
#include "server/engine/schedule/sequence.h"
#include "server/engine/stats.h"
#include "server/model/run/step.h"

namespace bitsift::engine {

// Decides which tokens each step runs, in which pages. It touches no model, clock or thread.
class Scheduler {
 public:
  // The most prompt tokens that join a decoding stream's step on a synchronous device. A CPU takes
  // about as long for each token, and the stream stands still meanwhile.
  static constexpr int kPromptTokensBesideDecodes = 64;

  // It speculates if the limits have room for drafts. Plan then runs any `draft_steps`.
  explicit Scheduler(const model::StepLimits& limits, SpeculationOptions speculation = {},
                     std::optional<DraftSteps> draft_steps = std::nullopt);

  // `listener` must live until its OnEnd, which may come from this or any later call.
  void Add(TokenizedRequest request, SequenceListener& listener);

  // Ends the requests that are cancelled or late, and plans the next step, which the caller must
  // then submit. Null if there is nothing to run before a step completes, a request is added or a
  // filter comes, or for a few milliseconds while one is expected. The plan is valid until the next
  // call of any method. Fewer than StepRunner::kMaxStepsInFlight steps must be in flight.
  const model::StepPlan* Plan(absl::Time now);

  // Takes the results of the oldest step in flight, and the time for which it had the device.
  void Complete(std::span<const model::RunResult> results, absl::Duration took = {});

  // Ends every request with `status`, and forgets the steps in flight. No request may be added
  // afterwards.
  void Abort(const absl::Status& status);

  int steps_in_flight() const { return static_cast<int>(planned_steps_ - completed_steps_); }

  SchedulerStats stats() const;

 private:
  // A part of a prompt, for the next step.
  struct Chunk {
    Sequence* sequence = nullptr;
    int length = 0;

    int rest() const { return sequence->runnable() - length; }
  };

  struct Step {
    std::vector<Sequence*> sequences;  // for each run
    int tokens = 0;
    bool has_prompts = false;
    bool has_drafts = false;
    bool catches_up = false;
  };

  Step& StepAt(int64_t number) { return steps_[number % steps_.size()]; }
  void RemoveEnded();
  bool AwaitsGuidedRuns() const;
  bool AwaitsDrafts();
  bool GrowRunning();
  bool AdmitWaiting();
  void Preempt(Sequence& sequence);
  void CountShares();
  int SortRunning();
  Speculator::Step BeginDrafts(int tokens);
  void Speculate(int tokens);
  void PlanPrompts(int budget);
  void PlanRun(Sequence& sequence, int length);

  const model::StepLimits limits_;
  StateCache cache_;
  Speculator speculator_;
  FairShares shares_;
  std::vector<std::unique_ptr<Sequence>> running_;
  std::vector<std::unique_ptr<Sequence>> waiting_;
  int64_t arrivals_ = 0;

  std::array<Step, model::StepRunner::kMaxStepsInFlight> steps_;
  int64_t planned_steps_ = 0;
  int64_t completed_steps_ = 0;
  int64_t preemptions_ = 0;

  // Members only so that they keep their capacity.
  model::StepPlan plan_;
  std::vector<Chunk> chunks_;
  std::vector<Sequence*> decoding_;
  std::vector<Sequence*> drafting_;   // of those
  std::vector<Speculating*> drafts_;  // theirs
};

}  // namespace bitsift::engine
