#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>

namespace bitsift {
namespace {

// Longer than the gap between two steps of a model; a sleeper takes about as long to wake.
constexpr std::chrono::microseconds kSpinTime(200);

// Spins for a few microseconds at most, and says whether `ready` came true.
bool SpinBriefly(const auto& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
  // With more threads than cores, the one that we wait for may need this core.
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back([this, thread] { Work(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++wakeups_;
  wakeups_.notify_all();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain, Body body) {
  if (count <= grain || threads_ == 1) {
    body(0, count, 0);
    return;
  }
  const Loop loop{count, grain, body};
  const int64_t grains = (count + grain - 1) / grain;
  loop_ = &loop;
  unfinished_.store(grains, std::memory_order_relaxed);
  unclaimed_ = grains;
  if (sleepers_ > 0) {
    ++wakeups_;
    wakeups_.notify_all();
  }
  while (RunShare(0)) {
  }
  while (!SpinBriefly([this] { return unfinished_ == 0; })) {
  }
}

// Shares shrink as the loop runs out: long runs of memory first, and an even finish.
bool ThreadPool::RunShare(int thread) {
  int64_t left = unclaimed_;
  int64_t share = 0;
  do {
    if (left == 0) return false;
    share = std::max<int64_t>(1, 2 * left / (int64_t{3} * threads_));
  } while (!unclaimed_.compare_exchange_weak(left, left - share));

  const auto [count, grain, body] = *loop_;
  const int64_t first = (count + grain - 1) / grain - left;
  body(first * grain, std::min(count, (first + share) * grain), thread);
  unfinished_ -= share;
  return true;
}

void ThreadPool::Work(int thread) {
  const auto needed = [this] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    while (RunShare(thread)) {
    }
    const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
    while (!SpinBriefly(needed)) {
      if (std::chrono::steady_clock::now() < bedtime) continue;
      const uint32_t seen = wakeups_;
      ++sleepers_;
      if (!needed()) wakeups_.wait(seen);
      --sleepers_;
      break;
    }
  }
}

}  // namespace bitsift
