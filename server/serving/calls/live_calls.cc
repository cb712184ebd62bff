#include "server/serving/calls/live_calls.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/refusal.h"

namespace bitsift::serving {

absl::Status LiveCalls::Admit(Member& call, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  for (absl::Status room = CheckRoom(); !room.ok(); room = CheckRoom()) {
    if (!EvictStalled(now)) return room;
  }
  calls_[&call] = {};
  return absl::OkStatus();
}

void LiveCalls::StartSending(Member& call, size_t bytes, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  const auto found = calls_.find(&call);
  if (found == calls_.end()) return;
  unsent_bytes_ += bytes - found->second.bytes;
  found->second = {bytes, now};
}

void LiveCalls::Remove(Member& call) {
  const absl::MutexLock lock(&mutex_);
  if (const auto entry = calls_.extract(&call)) unsent_bytes_ -= entry.mapped().bytes;
}

int LiveCalls::count() const {
  const absl::MutexLock lock(&mutex_);
  return static_cast<int>(calls_.size());
}

void LiveCalls::AwaitNone(absl::Time deadline) {
  const auto none = [this]()
                        ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return calls_.empty() || !awaiting_; };
  const absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithDeadline(absl::Condition(&none), deadline);
}

void LiveCalls::StopAwaiting() {
  const absl::MutexLock lock(&mutex_);
  awaiting_ = false;
}

absl::Status LiveCalls::CheckRoom() const {
  if (std::ssize(calls_) >= limits_.calls) {
    const std::string message = absl::StrFormat(
        "the server has its limit of %d open calls (see --max-streams)", limits_.calls);
    return WithReason(absl::ResourceExhaustedError(message), reason::kTooManyCalls);
  }
  if (unsent_bytes_ > limits_.unsent_bytes) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "over %d MiB of replies are waiting for slow readers", limits_.unsent_bytes >> 20));
  }
  return absl::OkStatus();
}

bool LiveCalls::EvictStalled(absl::Time now) {
  const auto oldest =
      std::ranges::min_element(calls_, {}, [](const auto& call) { return call.second.since; });
  if (oldest == calls_.end() || now - oldest->second.since < limits_.stall) return false;
  oldest->first->Evict();
  unsent_bytes_ -= oldest->second.bytes;
  calls_.erase(oldest);
  return true;
}

}  // namespace bitsift::serving
