#include "server/serving/calls/call.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/check.h"
#include "base/refusal.h"
#include "base/status.h"
#include "server/engine/request/check_request.h"
#include "server/serving/calls/limits.h"
#include "server/serving/calls/logprob_limit.h"

namespace bitsift::serving {
namespace {

constexpr size_t kOtherFieldsBytes = size_t{1} << 20;

int LongestContext(const ModelRegistry& models) {
  int context = 0;
  for (const auto& model : models.List()) context = std::max(context, model->limits().context);
  return context;
}

// A client would retry the engine's "the queue is full" for ever.
absl::Status CheckCanEverFit(size_t replies, int capacity) {
  const int most = std::min(kMaxChoices, capacity);
  if (std::cmp_less_equal(replies, most)) return absl::OkStatus();
  return WithReason(Invalid("the prompts times n must be at most %d, but are %d%s", most, replies,
                            most < kMaxChoices ? " (see --max-batch and --max-queue)" : ""),
                    reason::kTooManyChoices, "n");
}

}  // namespace

size_t MaxRequestBytes(const ModelRegistry& models) {
  // Twice the most text leaves room for the framing of a chat's messages.
  return std::min(2 * engine::kMaxBytesPerToken * LongestContext(models) + kOtherFieldsBytes,
                  kMaxMessageBytes);
}

absl::Status CheckRequestSize(const ModelRegistry& models, size_t bytes) {
  if (bytes <= kOtherFieldsBytes || bytes <= MaxRequestBytes(models)) return absl::OkStatus();
  return engine::PromptTooLong(
      absl::StrFormat("the request has %d bytes, far more than fits in the context of %d tokens",
                      bytes, LongestContext(models)));
}

// Where the engine's thread says which replies have output. It is shared with their callbacks, as a
// cancelled reply's last callback may come after the call has been destroyed.
struct Call::Inbox {
  std::atomic<bool> cancelled = false;
  absl::Mutex mutex;
  std::vector<int> ready ABSL_GUARDED_BY(mutex);
  std::function<void()> wake ABSL_GUARDED_BY(mutex);  // set only while `ready` is empty

  // With no choice, it only wakes the call.
  void Add(std::optional<int> choice) {
    absl::ReleasableMutexLock lock(&mutex);
    if (choice) ready.push_back(*choice);
    const std::function<void()> waiting = std::exchange(wake, nullptr);
    lock.Release();
    if (waiting) waiting();
  }

  void OnReady(std::function<void()> callback) {
    absl::ReleasableMutexLock lock(&mutex);
    DCHECK(!wake);
    if (ready.empty()) {
      wake = std::move(callback);
      return;
    }
    lock.Release();
    callback();
  }

  std::vector<int> Take() {
    const absl::MutexLock lock(&mutex);
    return std::exchange(ready, {});
  }
};

Call::Call(ServerState& server, CallRecord record)
    : server_(server), record_(std::move(record)), inbox_(std::make_shared<Inbox>()) {}

Call::~Call() {
  if (evict_) server_.live_calls.Remove(*this);
  LeaveKey();
}

absl::Status Call::Admit(std::function<void()> evict) {
  evict_ = std::move(evict);
  RETURN_IF_ERROR(server_.live_calls.Admit(*this, absl::Now(), caller().account(), record_.peer));
  return AdmitToKey();
}

absl::Status Call::AdmitToKey() {
  RETURN_IF_ERROR(server_.key_ledger.Open(caller().key(), absl::Now()));
  counts_for_key_ = true;
  return absl::OkStatus();
}

void Call::LeaveKey() {
  if (std::exchange(counts_for_key_, false)) server_.key_ledger.Close(caller().key());
}

// With no caller there would be no tenant, and callers would share their cached prefixes.
const Caller& Call::caller() const {
  CHECK(record_.caller.has_value());
  return *record_.caller;
}

Dispatcher::Job Call::JobOf(size_t bytes) const {
  return {caller().account(), bytes, [inbox = inbox_] { return inbox->cancelled.load(); }};
}

void Call::StartSending(size_t bytes) {
  server_.live_calls.StartSending(*this, bytes, absl::Now());
}

void Call::StopSending() { server_.live_calls.StopSending(*this); }

absl::StatusOr<ModelRegistry::Lease> Call::FindModel(const std::string& name) {
  ASSIGN_OR_RETURN(ModelRegistry::Lease model, server_.models.Find(name));
  record_.model = model->name();
  return model;
}

void Call::Submit(Submission submission, size_t request_bytes, const std::function<void()>& next) {
  // Each choice gets a copy of the prompt and of the stop matcher.
  const size_t cost = std::min(request_bytes * submission.choices, kMaxMessageBytes);
  auto enqueue = [this, submission = std::move(submission),
                  next](const absl::Status& turn) mutable {
    status_.Update(turn.ok() ? server_.dispatcher.Explain(Enqueue(submission)) : turn);
    next();
  };
  constexpr size_t kSmall = Dispatcher::kSmallRequestBytes;
  if (cost <= kSmall || request_bytes > kSmall) return enqueue(absl::OkStatus());
  server_.dispatcher.Prepare(JobOf(cost), std::move(enqueue));
}

absl::Status Call::Enqueue(Submission& submission) {
  ASSIGN_OR_RETURN(const ModelRegistry::Lease model, FindModel(submission.model));
  engine::Engine& engine = model->engine();
  RETURN_IF_ERROR(engine.health());
  RETURN_IF_ERROR(CheckCanEverFit(submission.replies(), engine.capacity()));
  engine::Request& request = submission.settings;
  request.tenant = caller().TenantFor(submission.cache_salt);
  request.account = caller().account();
  request.arrival = record_.start;
  std::vector<engine::TokenizedRequest> checked;
  for (engine::Request::Input& input : submission.inputs) {
    if (cancelled()) return absl::CancelledError("the request was cancelled");
    request.input.swap(input);
    ASSIGN_OR_RETURN(checked.emplace_back(), engine.Check(request, submission.choices));
    request.input.swap(input);
  }
  RETURN_IF_ERROR(FitLogprobs(request, submission.choices, submission.stream, checked));
  std::vector<engine::Reply> replies;
  for (size_t i = 0; i < checked.size(); ++i) {
    request.input = std::move(submission.inputs[i]);
    ASSIGN_OR_RETURN(std::vector<engine::Reply> choices,
                     engine.SubmitChoices(request, checked[i], submission.choices));
    for (engine::Reply& reply : choices) replies.push_back(std::move(reply));
  }

  stream_ = submission.stream;
  scoring_ = request.task == engine::Task::kScore;
  choices_per_input_ = submission.choices;
  if (model->text() != nullptr) tokenizer_ = model->text()->tokenizer();
  unfinished_ = static_cast<int>(replies.size());
  held_.resize(replies.size());
  const absl::MutexLock lock(&mutex_);
  replies_ = std::move(replies);
  for (int choice = 0; choice < unfinished_; ++choice) {
    if (cancelled()) replies_[choice].Cancel();
    Watch(choice);
  }
  return absl::OkStatus();
}

void Call::Watch(int choice) {
  replies_[choice].OnReady([choice, inbox = inbox_] { inbox->Add(choice); });
}

void Call::OnReady(std::function<void()> next) {
  if (finished()) return server_.dispatcher.Send(std::move(next));
  // The engine's thread may run the outer callback, so that only passes the work on.
  inbox_->OnReady([this, next = std::move(next)]() mutable {
    server_.dispatcher.Send([this, next = std::move(next)]() mutable {
      Collect();
      if (finished() || (stream_ && status_.ok())) return next();
      OnReady(std::move(next));
    });
  });
}

void Call::Wake() { inbox_->Add(std::nullopt); }

void Call::Collect() {
  {
    const absl::MutexLock lock(&mutex_);
    for (const int choice : inbox_->Take()) {
      engine::Output part = replies_[choice].Take();
      if (!part.finished) Watch(choice);
      Hold(choice, part);
    }
  }
  // A score is exempt: it has one float a token, so the context bounds it.
  if (held_logprobs_ > kMaxHeldLogprobs && !scoring_) {
    status_.Update(TooManyLogprobs());
    std::ranges::fill(held_, engine::Output());
  }
  if (!status_.ok()) Fail(status_);
  if (finished()) record_.usage = usage_;
}

void Call::Hold(int choice, engine::Output& part) {
  if (!scoring_ && !part.token_ids.empty() && !record_.first_token) {
    record_.first_token = absl::Now();
  }
  if (part.finished) {
    --unfinished_;
    usage_.completion_tokens += part.usage.completion_tokens;
    usage_.reasoning_tokens += part.usage.reasoning_tokens;
    usage_.draft_tokens += part.usage.draft_tokens;
    usage_.accepted_draft_tokens += part.usage.accepted_draft_tokens;
    if (choice % choices_per_input_ == 0) {
      usage_.prompt_tokens += part.usage.prompt_tokens;
      usage_.cached_tokens += part.usage.cached_tokens;
    }
  }
  status_.Update(part.status);
  held_logprobs_ += CountLogprobs(part);
  held_[choice].Append(part);
}

std::vector<engine::Output> Call::Take() {
  held_logprobs_ = 0;
  return std::exchange(held_, std::vector<engine::Output>(held_.size()));
}

size_t Call::TakeCost() const {
  constexpr size_t kBytesLikeALogprob = 64;
  return std::min(kBytesLikeALogprob * held_logprobs_, kMaxMessageBytes);
}

void Call::Fail(const absl::Status& error) {
  DCHECK(!error.ok());
  status_.Update(error);
  const absl::MutexLock lock(&mutex_);
  for (engine::Reply& reply : replies_) reply.Cancel();
}

void Call::Cancel() {
  const absl::MutexLock lock(&mutex_);
  inbox_->cancelled = true;
  for (engine::Reply& reply : replies_) reply.Cancel();
}

bool Call::cancelled() const { return inbox_->cancelled; }

void Call::End(const absl::Status& ending) {
  // Before the client hears of the end, so that its next call finds the place free.
  LeaveKey();
  if (record_.caller) server_.key_ledger.Record(caller().key(), ending.code(), usage_, absl::Now());
  server_.call_log.Add(record_, ending);
}

}  // namespace bitsift::serving
