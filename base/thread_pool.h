#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace bitsift {

// Persistent threads for loops that take microseconds. Workers spin briefly between loops and then
// sleep, so an idle pool uses no CPU. One thread at a time may use a pool.
class ThreadPool {
 public:
  // Processes items [begin, end). `thread` is below threads(), and no two concurrent calls share
  // it.
  using Body = absl::FunctionRef<void(int64_t begin, int64_t end, int thread)>;

  // The calling thread counts as one of `threads`.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return threads_; }

  // Covers [0, count) with calls of `body`, and returns when all are done. Ranges start at
  // multiples of `grain`, the fewest items that are worth a thread's while. Thread i processes the
  // i-th part of the items in order, and then steals work from the ends of the other parts.
  void ParallelFor(int64_t count, int64_t grain, Body body);

 private:
  struct Loop {
    int64_t count;
    int64_t grain;
    Body body;
  };

  // A half-open range, in units of Loop::grain items.
  struct alignas(8) Grains {
    int32_t begin;
    int32_t end;
  };

  // A thread's part of the loop, on a cache line that other threads touch only to steal work.
  struct alignas(64) Part {
    std::atomic<Grains> unclaimed;
    // Read only by a thread that has claimed grains, which keeps the loop alive. So a worker that
    // is asleep or descheduled between loops holds nobody up.
    std::optional<Loop> loop;
  };

  void Work(int thread);
  void RunLoop(int thread);
  int64_t RunPart(Part& part, int thread);

  const int threads_;
  std::vector<Part> parts_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;  // grains of the current loop not yet done
  alignas(64) std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> wakeups_ = 0;
  std::atomic<bool> stopping_ = false;
  std::vector<std::jthread> workers_;
};

}  // namespace bitsift
