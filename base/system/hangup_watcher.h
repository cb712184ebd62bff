#pragma once

#include <atomic>
#include <functional>
#include <thread>

namespace bitsift {

// While a watcher lives, SIGHUP calls `on_hangup` on an ordinary thread. Afterwards the signal is
// ignored, so that a late one cannot kill a program that is stopping. Only one watcher may live at
// a time.
class HangupWatcher {
 public:
  explicit HangupWatcher(std::function<void()> on_hangup);
  HangupWatcher(const HangupWatcher&) = delete;
  HangupWatcher& operator=(const HangupWatcher&) = delete;
  ~HangupWatcher();

 private:
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace bitsift
