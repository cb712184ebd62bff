#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace bitsift {

// Persistent threads for loops that take microseconds. Workers spin briefly between loops and then
// sleep, so an idle pool uses no CPU. One thread at a time may use a pool.
class ThreadPool {
 public:
  // Does items [begin, end). `thread`, below threads(), is unique among the calls that overlap.
  using Body = absl::FunctionRef<void(int64_t begin, int64_t end, int thread)>;

  // The calling thread counts as one of `threads`.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Covers [0, count) with calls of `body`, and returns when all are done. Ranges start at
  // multiples of `grain`, the fewest items that are worth a thread's while.
  void ParallelFor(int64_t count, int64_t grain, Body body);

 private:
  struct Loop {
    int64_t count;
    int64_t grain;
    Body body;
  };

  void Work(int thread);
  bool RunShare(int thread);

  const int threads_;
  // Read only by a thread that has claimed grains, which keeps the loop alive. So a worker that is
  // asleep or descheduled between loops holds nobody up.
  const Loop* loop_ = nullptr;
  std::atomic<int64_t> unclaimed_ = 0;  // grains
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> wakeups_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace bitsift
