// The life of a call, for every API: its place among the open calls, its model and tenant, its
// choices, the limits on what it holds, and its line in the log. An API only translates a request
// into a Submission, and each Output into a response.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/engine/reply/reply.h"
#include "server/serving/server_state.h"

namespace bitsift::serving {

// For one call, over all its inputs.
inline constexpr int kMaxChoices = 128;

// The largest request to the engine, or with a chat, that could hold an input that fits the longest
// context. Check it before parsing: a message of many tiny fields then takes twenty times its size.
size_t MaxRequestBytes(const ModelRegistry& models);
absl::Status CheckRequestSize(const ModelRegistry& models, size_t bytes);

// What one call asks of a model.
struct Submission {
  std::string model;  // as ModelRegistry::Find takes it
  std::vector<engine::Request::Input> inputs;
  int choices = 1;           // for each input
  engine::Request settings;  // with no input and no tenant
  std::string cache_salt;
  bool stream = false;  // whether output is wanted as it comes, and not only at the end

  size_t replies() const { return inputs.size() * choices; }
};

// A call is one chain of steps, each of which starts the next on whatever thread:
//
//   Admit, Submit, then OnReady and Take until finished(), then End.
//
// A call that needs no engine has only Admit and End. Wake, Cancel and cancelled are thread-safe,
// and the other methods belong to the current step. The owner keeps the call alive while a callback
// is due.
class Call final : private LiveCalls::Member {
 public:
  Call(ServerState& server, CallRecord record);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  // Gives up its place among the open calls, and cancels its replies.
  ~Call();

  CallRecord& record() { return record_; }
  const CallRecord& record() const { return record_; }

  // Takes a place among the open calls, as LiveCalls::Admit does, and then AdmitToKey. `evict` must
  // make the call end soon. It may be called on any thread until the call is destroyed. From here
  // on, the record must have its caller.
  absl::Status Admit(std::function<void()> evict);

  // Counts the call against its key's limits.
  absl::Status AdmitToKey();

  // For Dispatcher::Prepare: work of this cost, which a cancel interrupts.
  Dispatcher::Job JobOf(size_t bytes) const;

  // To be called around a write, which takes as long as the client likes.
  void StartSending(size_t bytes);
  void StopSending();

  // As ModelRegistry::Find. The record gets the model's name.
  absl::StatusOr<ModelRegistry::Lease> FindModel(const std::string& name);

  // From a job of `request_bytes`: tokenizes and queues a submission, and then calls `next`. A
  // submission that is refused finishes the call with the error.
  void Submit(Submission submission, size_t request_bytes, const std::function<void()>& next);

  // Calls `next` once, on the dispatcher's sending thread: when the call has finished or, for a
  // stream with no error, when there is output to take.
  void OnReady(std::function<void()> next);

  // Makes a stream's OnReady that is now waiting go on, though there may be no output to take.
  void Wake();

  // Each choice's output since the last Take, which may be empty. Choices are numbered through all
  // the inputs in turn. Only one part of each choice has `finished` set.
  std::vector<engine::Output> Take();

  // What to tell Dispatcher::Prepare of the work of writing the next Take as JSON.
  size_t TakeCost() const;

  // Whether every choice has ended. An error cancels the other choices, and their usage is counted.
  bool finished() const { return unfinished_ == 0; }
  // The first error of the call or of any choice.
  const absl::Status& status() const { return status_; }
  // Of the choices that have ended. Each input's prompt counts once.
  const engine::Usage& usage() const { return usage_; }
  // The model's, once a submission has been queued. Null if the model has none.
  const text::Tokenizer* tokenizer() const { return tokenizer_ ? &*tokenizer_ : nullptr; }

  // Makes the call finish soon, with `error` unless it already has one.
  void Fail(const absl::Status& error);

  // The client has gone: makes the call finish soon.
  void Cancel() ABSL_LOCKS_EXCLUDED(mutex_);
  bool cancelled() const;

  // Logs and counts the call, which must happen exactly once.
  void End(const absl::Status& ending);

 private:
  struct Inbox;

  void Evict() override { evict_(); }

  const Caller& caller() const;
  void LeaveKey();
  absl::Status Enqueue(Submission& submission);
  void Watch(int choice) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Collect();
  void Hold(int choice, engine::Output& part);

  ServerState& server_;
  CallRecord record_;
  std::function<void()> evict_;  // set by Admit
  std::shared_ptr<Inbox> inbox_;

  mutable absl::Mutex mutex_;
  std::vector<engine::Reply> replies_ ABSL_GUARDED_BY(mutex_);  // by choice

  bool counts_for_key_ = false;
  bool stream_ = false;
  bool scoring_ = false;
  int choices_per_input_ = 1;
  std::optional<text::Tokenizer> tokenizer_;
  std::vector<engine::Output> held_;  // by choice: collected from the reply, and not yet taken
  size_t held_logprobs_ = 0;
  int unfinished_ = 0;
  engine::Usage usage_;
  absl::Status status_;
};

}  // namespace bitsift::serving
