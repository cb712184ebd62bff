#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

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

  // Guards `tasks_` and `closed_`. Not absl::Mutex, which ThreadSanitizer understands only if
  // Abseil is built for it.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> tasks_;  // The mutex guards this and the next.
  bool closed_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace bitsift
