#pragma once

#include <atomic>
#include <cstdint>

namespace bitsift {

// A lock that is granted in the order of asking. With an ordinary one, a busy engine would take it
// again before another had woken.
class Turns {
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
