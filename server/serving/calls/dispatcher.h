#pragma once

#include <cstddef>
#include <functional>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "base/worker_pool.h"
#include "server/serving/calls/limits.h"

namespace bitsift::serving {

// Decides on which thread each part of a call runs. All calls share gRPC's few threads and the
// engine's one, so no call may keep either for long. Thread-safe.
class Dispatcher {
 public:
  // Tokenizing this much takes about a millisecond.
  static constexpr size_t kSmallRequestBytes = size_t{16} << 10;
  // Of the larger requests that are waiting or being prepared.
  static constexpr size_t kMaxBacklogBytes = 4 * kMaxMessageBytes;

  // Runs `work`, whose cost grows with the size of its request: now if that is small, and otherwise
  // on another thread. If the backlog is full, fails with RESOURCE_EXHAUSTED and runs nothing.
  absl::Status Prepare(size_t request_bytes, std::function<void()> work);

  // Waits until no work from Prepare is left on another thread.
  void AwaitPrepared();

  // Runs `work`, which must be brief, on the thread that sends replies.
  void Send(std::function<void()> work) { sender_.Post(std::move(work)); }

 private:
  absl::Mutex mutex_;
  size_t backlog_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  WorkerPool sender_{1};
  WorkerPool preparers_{2};  // last, so that it stops before what its tasks use
};

}  // namespace bitsift::serving
