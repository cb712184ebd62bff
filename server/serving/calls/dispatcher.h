#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <utility>

#include "absl/status/status.h"
#include "base/locks.h"
#include "base/sharing/fair_limit.h"
#include "base/sharing/fair_pool.h"
#include "base/worker_pool.h"
#include "server/serving/calls/limits.h"

namespace bitsift::serving {

// Decides on which thread each part of a call runs. All calls share the ports' few threads and the
// engine's one, so no call may work on any of those. Thread-safe.
class Dispatcher {
 public:
  // Tokenizing this much takes about a millisecond. Larger jobs have threads of their own, so that
  // an account's small requests pass its large ones.
  static constexpr size_t kSmallRequestBytes = size_t{16} << 10;
  // Of the larger jobs that are waiting or running.
  static constexpr size_t kMaxBacklogBytes = 4 * kMaxMessageBytes;

  struct Job {
    Account account = 0;
    size_t bytes = 0;  // the work's cost, as that of a request of this size
    // Cheap and thread-safe. Without it, the work is done whatever happens.
    std::function<bool()> is_cancelled;
    bool may_be_refused = true;
  };

  Dispatcher();

  // Calls `work` on another thread, in the account's turn. In place of OK it gets CANCELLED or
  // UNAVAILABLE if nobody waits for it any more; and at once RESOURCE_EXHAUSTED, if the backlog is
  // full. While it runs, Interrupted() says whether it is still wanted.
  void Prepare(Job job, std::function<void(const absl::Status&)> work);

  // For a job's thread: `outcome`, or the cause if it is the error of an interruption.
  absl::Status Explain(const absl::Status& outcome) const;

  // Interrupts the jobs that can be cancelled, now and from now on.
  void Abandon() { abandoned_ = true; }

  // Waits until no job is left.
  void AwaitPrepared();

  // Runs `work`, which must be brief, on the thread that sends replies.
  void Send(std::function<void()> work) { sender_.Post(std::move(work)); }

 private:
  absl::Status Admit(const Job& job, int64_t large_bytes);
  absl::Status CauseOfInterruption() const;

  std::atomic<bool> abandoned_ = false;
  Mutex mutex_;
  CondVar became_idle_;
  int64_t jobs_ ABSL_GUARDED_BY(mutex_) = 0;
  FairLimit backlog_ ABSL_GUARDED_BY(mutex_){kMaxBacklogBytes, kMaxMessageBytes};
  WorkerPool sender_{1};
  // Last, so that they stop before what their tasks use.
  FairPool small_jobs_;
  FairPool large_jobs_;
};

}  // namespace bitsift::serving
