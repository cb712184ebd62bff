#pragma once

#include <atomic>
#include <cstdint>

namespace bitsift::engine {

// A fair lock: threads get it in the order in which they asked. With std::mutex, a busy engine
// would lock again before a waiting engine had woken.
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

}  // namespace bitsift::engine
