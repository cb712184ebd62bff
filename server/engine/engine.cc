#include "server/engine/engine.h"

#include <algorithm>
#include <iterator>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "base/check.h"
#include "base/locks.h"
#include "base/refusal.h"
#include "base/sharing/fair_limit.h"
#include "base/status.h"
#include "server/engine/reply/responder.h"
#include "server/engine/request/check_request.h"
#include "server/engine/schedule/scheduler.h"

namespace bitsift::engine {

class Engine::Loop {
 public:
  Loop(model::StepRunner& runner, const text::ModelText* text, EngineOptions options)
      : limits_(runner.limits()),
        text_(text),
        options_(std::move(options)),
        runner_(runner),
        scheduler_(limits_, options_.speculation, StepsOf(runner.draft_runner())),
        unfinished_(capacity(), /*reserve=*/capacity()),
        stats_{scheduler_.stats()},
        guides_(text, limits_.vocabulary, [this] { OnMask(); }),
        thread_([this] { Run(); }) {}

  const model::StepLimits& limits() const { return limits_; }
  int capacity() const { return limits_.sequences + options_.max_queue; }
  const text::ModelText* text() const { return text_; }
  absl::StatusOr<std::vector<Reply>> Submit(const Request& request,
                                            const TokenizedRequest& tokenized, int choices);
  void StartDraining(absl::Time deadline);
  void Abort(const absl::Status& cause);
  void AwaitStop();
  absl::Status health() const;
  EngineStats stats() const;

 private:
  struct Arrival {
    TokenizedRequest tokenized;
    std::unique_ptr<Responder> responder;
  };

  absl::Status CheckRoom(Account account, int replies) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void OnMask();
  std::optional<DraftSteps> StepsOf(model::StepRunner* draft_runner);

  // On the engine's thread.
  void Run();
  bool AwaitWork();
  absl::Status Step();
  absl::Time SubmitStep(model::StepRunner& runner, const model::StepPlan& plan) const;
  void Deliver();
  void Fail(const absl::Status& error);

  const model::StepLimits limits_;
  const text::ModelText* const text_;
  const EngineOptions options_;

  // Only the engine's thread uses these.
  model::StepRunner& runner_;
  Scheduler scheduler_;
  std::vector<std::unique_ptr<Responder>> responders_;
  bool found_no_work_ = true;
  // A step's time runs from the end of the one before, and so includes the host's work unless that
  // was planned ahead. Sleeping, draft steps and other engines' turns move this forward.
  absl::Time step_start_;
  absl::Duration step_time_;  // of all steps

  mutable Mutex mutex_;
  CondVar work_arrived_;
  CondVar has_stopped_;
  std::vector<Arrival> arrivals_ ABSL_GUARDED_BY(mutex_);
  FairLimit unfinished_ ABSL_GUARDED_BY(mutex_);
  EngineStats stats_ ABSL_GUARDED_BY(mutex_);
  absl::Status health_ ABSL_GUARDED_BY(mutex_);
  absl::Time drain_deadline_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  bool mask_arrived_ ABSL_GUARDED_BY(mutex_) = false;

  Guides guides_;        // thread-safe
  std::jthread thread_;  // last, so that it starts last and is joined first
};

// The request has been checked first, so that a full queue never tells a client to retry what can
// never fit.
absl::StatusOr<std::vector<Reply>> Engine::Loop::Submit(const Request& request,
                                                        const TokenizedRequest& tokenized,
                                                        int choices) {
  DCHECK(choices >= 1);
  const absl::Time arrival = request.arrival.value_or(absl::Now());
  {
    // Asked twice, so that an overloaded server compiles no format for a request that it refuses.
    const MutexLock lock(mutex_);
    RETURN_IF_ERROR(CheckRoom(tokenized.account, choices));
  }
  absl::StatusOr<Responder> created = Responder::Create(
      request, tokenized,
      {text_, arrival, options_.max_unread_bytes, options_.send_interval, &guides_});
  // All else about the request has been checked.
  if (absl::IsInvalidArgument(created.status())) {
    return WithReason(created.status(), reason::kInvalidFormat);
  }
  ASSIGN_OR_RETURN(const Responder original, std::move(created));
  std::vector<Arrival> arrivals;
  std::vector<Reply> replies;
  for (int choice = 0; choice < choices; ++choice) {
    arrivals.push_back({tokenized, original.Clone()});
    arrivals.back().tokenized.steering.settings.seed += choice;
    replies.push_back(arrivals.back().responder->MakeReply());
  }

  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(CheckRoom(tokenized.account, choices));
  std::ranges::move(arrivals, std::back_inserter(arrivals_));
  unfinished_.Add(tokenized.account, choices);
  work_arrived_.NotifyOne();
  return replies;
}

void Engine::Loop::StartDraining(absl::Time deadline) {
  const MutexLock lock(mutex_);
  if (health_.ok()) health_ = absl::UnavailableError("the server is shutting down");
  drain_deadline_ = std::min(drain_deadline_, deadline);
  work_arrived_.NotifyOne();
}

void Engine::Loop::Abort(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  health_ = cause;
  drain_deadline_ = absl::InfinitePast();
  work_arrived_.NotifyOne();
}

void Engine::Loop::AwaitStop() {
  const MutexLock lock(mutex_);
  while (!stopped_) has_stopped_.Wait(mutex_);
}

absl::Status Engine::Loop::health() const {
  const MutexLock lock(mutex_);
  return health_;
}

EngineStats Engine::Loop::stats() const {
  const MutexLock lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting = static_cast<int>(unfinished_.used() - stats.running);  // with the arrivals
  return stats;
}

absl::Status Engine::Loop::CheckRoom(Account account, int replies) const {
  RETURN_IF_ERROR(health_);
  if (unfinished_.HasRoom(account, replies)) return absl::OkStatus();
  const std::string message = absl::StrFormat(
      "the queue is full: the server takes a batch of %d requests and %d more (see --max-queue)",
      limits_.sequences, options_.max_queue);
  return WithReason(absl::ResourceExhaustedError(message), reason::kQueueFull);
}

void Engine::Loop::OnMask() {
  const MutexLock lock(mutex_);
  mask_arrived_ = true;
  work_arrived_.NotifyOne();
}

std::optional<DraftSteps> Engine::Loop::StepsOf(model::StepRunner* draft_runner) {
  if (draft_runner == nullptr) return std::nullopt;
  const auto run =
      [this, draft_runner](const model::StepPlan& plan) -> absl::StatusOr<DraftSteps::Outcome> {
    const absl::Time asked = absl::Now();
    const absl::Time start = SubmitStep(*draft_runner, plan);
    ASSIGN_OR_RETURN(const std::span<const model::RunResult> results, draft_runner->Collect());
    const absl::Time end = absl::Now();
    step_start_ += end - asked;
    return DraftSteps::Outcome{results, end - start};
  };
  return DraftSteps{draft_runner->limits(), run};
}

// Returns when the step was given to the device, which on a CPU may be after another engine's.
absl::Time Engine::Loop::SubmitStep(model::StepRunner& runner, const model::StepPlan& plan) const {
  std::unique_lock turn(*options_.cpu_lock, std::defer_lock);
  if (!limits_.asynchronous) turn.lock();
  const absl::Time start = absl::Now();
  runner.Submit(plan);
  return start;
}

void Engine::Loop::Run() {
  absl::Status device;
  while (AwaitWork()) {
    device = Step();
    if (!device.ok()) Fail(device);
  }
  // Leaves nothing running on the device, whose memory the owner may now free.
  for (int left = scheduler_.steps_in_flight(); left > 0 && device.ok(); --left) {
    device = runner_.Collect().status();
  }
  scheduler_.Abort(health());
  Deliver();

  const MutexLock lock(mutex_);
  stopped_ = true;
  has_stopped_.NotifyAll();
}

// Sleeps while there is nothing to do, and takes in the arrivals. Returns false when it is time to
// stop, after which no request can arrive.
bool Engine::Loop::AwaitWork() {
  const MutexLock lock(mutex_);
  if (found_no_work_ && !responders_.empty() && !mask_arrived_ && arrivals_.empty()) {
    // The scheduler waits for a format's mask. The end of its patience, a cancel or a deadline does
    // not wake this thread, so the wait is short.
    constexpr std::chrono::milliseconds kLongestWait(2);
    work_arrived_.WaitFor(mutex_, kLongestWait);
  }
  mask_arrived_ = false;
  // One more pass is due while a step is in flight, or `stats_` counts pages that have been freed.
  const bool settled = scheduler_.steps_in_flight() == 0 && stats_.used_pages == 0;
  while (unfinished_.used() == 0 && settled && health_.ok()) work_arrived_.Wait(mutex_);
  for (Arrival& arrival : arrivals_) {
    scheduler_.Add(std::move(arrival.tokenized), *arrival.responder);
    responders_.push_back(std::move(arrival.responder));
  }
  arrivals_.clear();
  return health_.ok() || (unfinished_.used() > 0 && absl::Now() < drain_deadline_);
}

// Submits the next step if there is one, and then collects the oldest, unless the device has room
// for another step to be planned ahead.
absl::Status Engine::Loop::Step() {
  if (found_no_work_) step_start_ = absl::Now();
  // Replies are delivered while a GPU works, and before a CPU's step or a draft takes this thread.
  if (runner_.draft_runner() != nullptr) Deliver();
  const model::StepPlan* plan = scheduler_.Plan(absl::Now());
  const int in_flight = scheduler_.steps_in_flight();
  if (!limits_.asynchronous) Deliver();
  if (plan != nullptr) {
    const absl::Time asked = absl::Now();
    step_start_ += SubmitStep(runner_, *plan) - asked;
  }
  if (limits_.asynchronous) Deliver();

  found_no_work_ = in_flight == 0;
  const bool may_plan_ahead =
      limits_.asynchronous && plan != nullptr && in_flight < model::StepRunner::kMaxStepsInFlight;
  if (in_flight == 0 || may_plan_ahead) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::span<const model::RunResult> results, runner_.Collect());
  const absl::Time end = absl::Now();
  const absl::Duration took = end - std::exchange(step_start_, end);
  step_time_ += took;
  scheduler_.Complete(results, took);
  return absl::OkStatus();
}

void Engine::Loop::Deliver() {
  const absl::Time now = absl::Now();
  {
    // The counts change first, so that whoever sees a reply finish finds its place free.
    const MutexLock lock(mutex_);
    static_cast<SchedulerStats&>(stats_) = scheduler_.stats();
    stats_.step_seconds = absl::ToDoubleSeconds(step_time_);
    stats_.decoded_bytes = runner_.decoded_bytes();
    if (const model::StepRunner* drafter = runner_.draft_runner())
      stats_.decoded_bytes += drafter->decoded_bytes();
    for (const auto& responder : responders_) {
      responder->Count(now, stats_);
      if (responder->finished()) unfinished_.Add(responder->account(), -1);
    }
  }
  for (const auto& responder : responders_) responder->Send(now);
  std::erase_if(responders_, [](const auto& responder) { return responder->finished(); });
}

void Engine::Loop::Fail(const absl::Status& error) {
  const absl::Status failure =
      absl::UnavailableError(absl::StrFormat("the device failed: %s", error.message()));
  Abort(failure);
  if (options_.on_failure) options_.on_failure(failure);
}

Engine::Engine(model::StepRunner& runner, const text::ModelText* text, EngineOptions options)
    : loop_(std::make_unique<Loop>(runner, text, std::move(options))) {}

Engine::~Engine() { Drain(absl::InfinitePast()); }

absl::StatusOr<Reply> Engine::Submit(const Request& request) {
  ASSIGN_OR_RETURN(const TokenizedRequest tokenized, Check(request, 1));
  ASSIGN_OR_RETURN(std::vector<Reply> replies, SubmitChoices(request, tokenized, 1));
  return std::move(replies.front());
}

absl::StatusOr<TokenizedRequest> Engine::Check(const Request& request, int choices) const {
  return CheckRequest(request, limits(), loop_->text(), choices);
}

absl::StatusOr<std::vector<Reply>> Engine::SubmitChoices(const Request& request,
                                                         const TokenizedRequest& tokenized,
                                                         int choices) {
  return loop_->Submit(request, tokenized, choices);
}

void Engine::Drain(absl::Time deadline) {
  StartDraining(deadline);
  loop_->AwaitStop();
}

void Engine::StartDraining(absl::Time deadline) { loop_->StartDraining(deadline); }

void Engine::Abort(const absl::Status& cause) { loop_->Abort(cause); }

absl::Status Engine::health() const { return loop_->health(); }

EngineStats Engine::stats() const { return loop_->stats(); }

const model::StepLimits& Engine::limits() const { return loop_->limits(); }

int Engine::capacity() const { return loop_->capacity(); }

}  // namespace bitsift::engine
