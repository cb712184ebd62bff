#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "base/check.h"
#include "base/idle_prefetch.h"

namespace bitsift {
namespace {

// Longer than the gap between two steps of a model; a sleeping worker takes about as long to wake.
constexpr std::chrono::microseconds kSpinTime(200);

// Spins for a few microseconds at most, and says whether `ready` came true.
bool SpinBriefly(const auto& ready) {
  for (int i = 0; i < 256; ++i) {
    if (ready()) return true;
    idle_prefetch.Step();
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // most Arm cores do not pause at YIELD
#endif
  }
  // With more threads than cores, the thread that we wait for may need this core.
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads), parts_(threads) {
  DCHECK(threads >= 1);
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
  grain *= count / grain / INT32_MAX + 1;  // so that the number of grains fits 32 bits
  const int64_t grains = (count + grain - 1) / grain;
  const auto start_of = [&](int thread) {
    return static_cast<int32_t>((grains * thread + threads_ - 1) / threads_);
  };
  unfinished_.store(grains, std::memory_order_relaxed);
  for (int thread = threads_ - 1; thread >= 0; --thread) {
    parts_[thread].loop.emplace(Loop{count, grain, body});
    parts_[thread].unclaimed.store({start_of(thread), start_of(thread + 1)},
                                   std::memory_order_release);
  }
  // A worker that is falling asleep either sees its part, or is counted in `sleepers_` here. The
  // read-modify-write orders the stores above before this read, as a fence would.
  if (sleepers_.fetch_add(0) > 0) {
    ++wakeups_;
    wakeups_.notify_all();
  }
  RunLoop(0);
  while (!SpinBriefly([this] { return unfinished_ == 0; })) {
  }
}

// Claims half of what is left of `part` at a time, the owner from the front and a thief from the
// back. Ranges so shrink: long runs of memory first, and an even finish. Returns the grains done.
int64_t ThreadPool::RunPart(Part& part, int thread) {
  const bool own = &part == &parts_[thread];
  int64_t done = 0;
  for (Grains left = part.unclaimed; left.begin < left.end;) {
    const int32_t count = (left.end - left.begin) / 2 + (left.end - left.begin) % 2;
    const int32_t cut = own ? left.begin + count : left.end - count;
    const Grains front{left.begin, cut};
    const Grains back{cut, left.end};
    if (!part.unclaimed.compare_exchange_weak(left, own ? back : front)) continue;
    const auto [items, grain, body] = *part.loop;
    const Grains share = own ? front : back;
    body(share.begin * grain, std::min(items, share.end * grain), thread);
    done += count;
    left = part.unclaimed;
  }
  return done;
}

void ThreadPool::RunLoop(int thread) {
  for (int i = 0; i < threads_; ++i) {
    if (const int64_t done = RunPart(parts_[(thread + i) % threads_], thread); done > 0)
      unfinished_ -= done;
  }
}

void ThreadPool::Work(int thread) {
  const auto needed = [&] {
    const Grains own = parts_[thread].unclaimed;
    return own.begin < own.end || stopping_;
  };
  while (!stopping_) {
    RunLoop(thread);
    const auto spin_until = std::chrono::steady_clock::now() + kSpinTime;
    while (!SpinBriefly(needed)) {
      if (std::chrono::steady_clock::now() < spin_until) continue;
      const uint32_t seen = wakeups_;
      ++sleepers_;
      if (!needed()) wakeups_.wait(seen);
      --sleepers_;
      break;
    }
  }
}

}  // namespace bitsift
