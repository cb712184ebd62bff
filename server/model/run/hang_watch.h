#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "absl/time/time.h"

namespace bitsift::model {

// Reports a call to a device that does not return. Nothing can interrupt a kernel that hangs, so
// the report comes from a thread of the watch's own.
class HangWatch {
 public:
  // `on_hang` is called at most once, and must not block. Without it, nothing is watched.
  HangWatch(absl::Duration timeout, std::function<void(const absl::Status&)> on_hang);
  ~HangWatch() { stopping_.Notify(); }

  // Watches a call until the result is destroyed. Calls may not overlap or nest.
  [[nodiscard]] auto WatchCall() {
    ++edges_;
    return absl::MakeCleanup([this] { ++edges_; });
  }

 private:
  std::atomic<uint64_t> edges_ = 0;  // starts and ends of calls, so odd during one
  absl::Notification stopping_;
  std::jthread thread_;  // last, so that it is joined first
};

}  // namespace bitsift::model
