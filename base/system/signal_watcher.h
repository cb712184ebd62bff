#pragma once

#include <csignal>
#include <functional>
#include <initializer_list>
#include <thread>
#include <utility>
#include <vector>

namespace bitsift {

// While a watcher lives, the first of `signals` to arrive calls `on_signal` on an ordinary thread,
// and a second one ends the process at once. Only one watcher may live at a time.
class SignalWatcher {
 public:
  SignalWatcher(std::initializer_list<int> signals, std::function<void()> on_signal);
  SignalWatcher(const SignalWatcher&) = delete;
  SignalWatcher& operator=(const SignalWatcher&) = delete;
  ~SignalWatcher();

 private:
  std::vector<std::pair<int, struct sigaction>> previous_actions_;
  std::thread thread_;
};

}  // namespace bitsift
