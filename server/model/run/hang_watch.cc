#include "server/model/run/hang_watch.h"

#include <utility>

#include "absl/strings/str_format.h"

namespace bitsift::model {

HangWatch::HangWatch(absl::Duration timeout, std::function<void(const absl::Status&)> on_hang) {
  if (!on_hang) return;
  thread_ = std::jthread([this, timeout, on_hang = std::move(on_hang)] {
    // Looks are counted and the clock is not read, so a process that was suspended has not hung.
    constexpr int kLooks = 8;
    uint64_t seen = 0;
    for (int looks = 0; looks < kLooks;) {
      if (stopping_.WaitForNotificationWithTimeout(timeout / kLooks)) return;
      const uint64_t edges = edges_;
      looks = edges == std::exchange(seen, edges) && edges % 2 == 1 ? looks + 1 : 0;
    }
    on_hang(absl::UnavailableError(absl::StrFormat(
        "the device failed: a step has not ended after %g s (see --step-timeout-seconds)",
        absl::ToDoubleSeconds(timeout))));
  });
}

}  // namespace bitsift::model
