// Locks that both of our checkers can see. Clang's thread-safety analysis knows nothing of
// std::mutex in libstdc++, and ThreadSanitizer nothing of absl::Mutex in Debian's build of Abseil.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

#include "absl/base/thread_annotations.h"

namespace bitsift {

class ABSL_LOCKABLE Mutex {
 public:
  void Lock() ABSL_EXCLUSIVE_LOCK_FUNCTION() { mutex_.lock(); }
  bool TryLock() ABSL_EXCLUSIVE_TRYLOCK_FUNCTION(true) { return mutex_.try_lock(); }
  void Unlock() ABSL_UNLOCK_FUNCTION() { mutex_.unlock(); }

 private:
  friend class CondVar;

  std::mutex mutex_;
};

class ABSL_SCOPED_LOCKABLE MutexLock {
 public:
  explicit MutexLock(Mutex& mutex) ABSL_EXCLUSIVE_LOCK_FUNCTION(mutex) : mutex_(mutex) {
    mutex_.Lock();
  }
  // Takes over the lock that a TryLock got.
  MutexLock(Mutex& mutex, std::adopt_lock_t) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) : mutex_(mutex) {}
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;
  ~MutexLock() ABSL_UNLOCK_FUNCTION() { mutex_.Unlock(); }

 private:
  Mutex& mutex_;
};

// A wait may end for no reason. It takes no predicate, because the analysis could not see that a
// lambda runs under the lock.
class CondVar {
 public:
  void Wait(Mutex& mutex) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock held(mutex.mutex_, std::adopt_lock);
    changed_.wait(held);
    held.release();
  }

  void WaitFor(Mutex& mutex, std::chrono::milliseconds timeout)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    std::unique_lock held(mutex.mutex_, std::adopt_lock);
    changed_.wait_for(held, timeout);
    held.release();
  }

  void NotifyOne() { changed_.notify_one(); }
  void NotifyAll() { changed_.notify_all(); }

 private:
  std::condition_variable changed_;
};

// A fair lock: threads get it in the order in which they asked. With a Mutex, a busy thread would
// lock again before a waiting one had woken.
class TicketLock {
 public:
  void lock() {
    const uint32_t ticket = next_ticket_++;
    for (uint32_t now = serving_; now != ticket; now = serving_) serving_.wait(now);
  }

  void unlock() {
    ++serving_;
    serving_.notify_all();
  }

 private:
  std::atomic<uint32_t> next_ticket_ = 0;
  std::atomic<uint32_t> serving_ = 0;
};

}  // namespace bitsift
