#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "base/locks.h"

namespace bitsift {

// Threads that start tasks in the order they were posted, and sleep while there are none.
class WorkerPool {
 public:
  explicit WorkerPool(int threads);
  // Waits until the queued tasks have run.
  ~WorkerPool();

  // Thread-safe, and never waits for a task.
  void Post(std::function<void()> task);

 private:
  // Waits for a task. Returns an empty one when the pool is closed and has no more.
  std::function<void()> Next();

  Mutex mutex_;
  CondVar changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::thread> threads_;
};

}  // namespace bitsift
