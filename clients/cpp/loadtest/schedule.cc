#include "clients/cpp/loadtest/schedule.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace bitsift {

ArrivalSchedule::ArrivalSchedule(const OfferedLoad& load)
    : load_(load),
      random_(load.seed),
      total_(load.requests > 0 ? load.requests : std::numeric_limits<int64_t>::max()) {
  if (load.rate == 0) return;
  span_ = total_ / load.rate;
  if (load.duration > 0 && load.duration < span_) {
    span_ = load.duration;
    total_ = std::max<int64_t>(1, std::llround(load.rate * span_));
  }
  DrawNext();
}

std::optional<double> ArrivalSchedule::TakeDue(double now, int64_t open) {
  if (Ended(now) || (load_.rate > 0 ? next_ > now : open >= load_.concurrency)) return std::nullopt;
  ++taken_;
  if (load_.rate == 0) return now;
  const double start = next_;
  if (taken_ < total_) DrawNext();
  return start;
}

bool ArrivalSchedule::Ended(double now) const {
  // At a rate, a start that is overdue still counts: leaving it out would hide the delay.
  return taken_ == total_ || (load_.rate == 0 && load_.duration > 0 && now >= load_.duration);
}

// Given their number, Poisson arrivals are independent and uniform. This is the least of those
// left.
void ArrivalSchedule::DrawNext() {
  const double uniform = ((random_() >> 11) + 1) * 0x1p-53;
  next_ -= (span_ - next_) * std::expm1(std::log(uniform) / (total_ - taken_));
}

}  // namespace bitsift
