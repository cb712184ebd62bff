#pragma once

#include <array>
#include <chrono>
#include <deque>
#include <functional>
#include <list>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/locks.h"
#include "base/sharing/account.h"

namespace bitsift {

// Threads that accounts take in turns. An account's tasks start in order, and never have all the
// threads. An account whose long tasks take over a fifth of a core has its next ones run on threads
// of a lower priority, since a busy thread beside a model's own stalls every step on the CPU.
class FairPool {
 public:
  struct Options {
    int threads_per_account = 1;
    // In processor time: as much work as may come at once at the normal priority. Tasks of under a
    // tenth of this are not counted. With 0, all run at the lower priority.
    std::chrono::nanoseconds slow_task = std::chrono::milliseconds(5);
  };

  explicit FairPool(const Options& options);
  // Waits until the queued tasks have run.
  ~FairPool();

  // Thread-safe, and never waits for a task.
  void Post(Account account, std::function<void()> task);

 private:
  using Clock = std::chrono::steady_clock;

  enum Lane { kQuick, kSlow, kLanes };

  struct Queue {
    Account account = 0;
    std::deque<std::function<void()>> tasks;
    std::array<int, kLanes> running = {};
    Clock::time_point in_debt_until;

    bool idle() const { return tasks.empty() && running[kQuick] + running[kSlow] == 0; }
  };
  using Place = std::list<Queue>::iterator;

  void Work(Lane lane);
  Lane LaneOf(const Queue& queue, Clock::time_point now) const;
  // The end of `queues_` if no task may start in the lane.
  Place FindNext(Lane lane) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeLanes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  Mutex mutex_;
  std::array<CondVar, kLanes> has_work_;
  std::list<Queue> queues_ ABSL_GUARDED_BY(mutex_);  // the one that has waited longest first
  absl::flat_hash_map<Account, Place> places_ ABSL_GUARDED_BY(mutex_);
  int64_t waiting_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace bitsift
