#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <random>

#include "absl/status/status.h"

namespace bitsift {

// When to try one call again.
class Retries {
 public:
  using Clock = std::chrono::system_clock;

  Retries(int count, std::optional<std::chrono::milliseconds> timeout)
      : left_(count), deadline_(timeout ? Clock::now() + *timeout : Clock::time_point::max()) {}

  Clock::time_point deadline() const { return deadline_; }

  // Nothing if the call is to end with this status.
  std::optional<Clock::time_point> After(const absl::Status& status) {
    if (!(absl::IsUnavailable(status) || absl::IsResourceExhausted(status)) || left_-- <= 0) {
      return std::nullopt;
    }
    constexpr std::chrono::milliseconds kLongestPause(8000);
    pause_ = std::min(2 * pause_, kLongestPause);
    // At random, so that clients that were refused together do not come back together.
    std::random_device entropy;
    const Clock::time_point next =
        Clock::now() + pause_ * std::uniform_int_distribution(50, 100)(entropy) / 100;
    return next < deadline_ ? std::optional(next) : std::nullopt;
  }

 private:
  int left_;
  Clock::time_point deadline_;
  std::chrono::milliseconds pause_{250};
};

}  // namespace bitsift
