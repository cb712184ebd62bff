#pragma once

#include <cstddef>
#include <functional>
#include <limits>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "base/locks.h"
#include "server/engine/draft/options.h"
#include "server/engine/reply/reply.h"
#include "server/engine/request/request.h"
#include "server/engine/stats.h"
#include "server/model/run/step.h"

namespace bitsift::text {
class ModelText;
}  // namespace bitsift::text

namespace bitsift::engine {

struct EngineOptions {
  // How many unfinished requests there may be beyond those that fit in a batch. Accounts within
  // their share may then add as many again, as FairLimit describes.
  int max_queue = 256;
  // A reply with more than this that its reader has not taken ends with RESOURCE_EXHAUSTED.
  size_t max_unread_bytes = std::numeric_limits<size_t>::max();
  // The least time between two parts of a reply, but for its last. Faster tokens share a part.
  absl::Duration send_interval;
  SpeculationOptions speculation;  // if the runner has room for drafts
  // Held for each step on the CPU. A step uses every core, so the engines of a server share one
  // lock.
  std::shared_ptr<TicketLock> cpu_lock = std::make_shared<TicketLock>();
  // Called once, on the engine's thread, if the device fails. It must not block.
  std::function<void(const absl::Status&)> on_failure;
};

// Runs requests in continuous batches on a thread of its own, which sleeps while there are none.
// All methods are thread-safe.
class Engine {
 public:
  // `runner` and `text` must outlive the engine, and nothing else may use the runner meanwhile.
  // With no `text`, requests and replies have only token ids.
  Engine(model::StepRunner& runner, const text::ModelText* text, EngineOptions options = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  // Drains, with no time to spare.
  ~Engine();

  // Checks and tokenizes the request on the caller's thread, and queues it. Fails with
  //   INVALID_ARGUMENT     for a bad field, or an input that does not fit the context,
  //   FAILED_PRECONDITION  if it needs a tokenizer or chat template that the model lacks,
  //   RESOURCE_EXHAUSTED   if the queue is full,
  //   UNAVAILABLE          if health() is not OK.
  absl::StatusOr<Reply> Submit(const Request& request);

  // The two halves of Submit, for several replies to one request, which is checked, rendered,
  // tokenized and compiled once. Choice i has the request's seed plus i. All of them are queued, or
  // none.
  absl::StatusOr<TokenizedRequest> Check(const Request& request, int choices) const;
  absl::StatusOr<std::vector<Reply>> SubmitChoices(const Request& request,
                                                   const TokenizedRequest& tokenized, int choices);

  // Refuses new requests, and returns once every reply has finished. Those that are still running
  // at `deadline` finish with UNAVAILABLE. Another call may bring the deadline forward.
  void Drain(absl::Time deadline);

  // As Drain, but returns at once.
  void StartDraining(absl::Time deadline);

  // Makes all requests, now and later, fail with `cause`. It does not wait.
  void Abort(const absl::Status& cause);

  // UNAVAILABLE, for good, once the device has failed or Drain has been called.
  absl::Status health() const;

  // As of the last step.
  EngineStats stats() const;

  const model::StepLimits& limits() const;

  // The most requests that one account may have unfinished at once.
  int capacity() const;

 private:
  class Loop;

  std::unique_ptr<Loop> loop_;
};

}  // namespace bitsift::engine
