#include "server/serving/calls/live_calls.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/refusal.h"

namespace bitsift::serving {

LiveCalls::LiveCalls(const CallLimits& limits)
    : limits_(limits),
      places_(limits.calls, limits.reserve()),
      unsent_bytes_(limits.unsent_bytes, /*reserve=*/limits.unsent_bytes) {}

absl::Status LiveCalls::Admit(Member& call, absl::Time now, Account account, std::string peer) {
  const absl::MutexLock lock(&mutex_);
  for (absl::Status room = CheckRoom(account); !room.ok(); room = CheckRoom(account)) {
    if (!EvictStalled(now)) return room;
  }
  calls_[&call] = {account, std::move(peer)};
  places_.Add(account, 1);
  return absl::OkStatus();
}

void LiveCalls::StartSending(Member& call, size_t bytes, absl::Time now) {
  const absl::MutexLock lock(&mutex_);
  const auto found = calls_.find(&call);
  if (found == calls_.end()) return;
  Entry& entry = found->second;
  const auto sending = static_cast<int64_t>(bytes);
  unsent_bytes_.Add(entry.account, sending - std::exchange(entry.sending_bytes, sending));
  entry.sending_since = now;
}

void LiveCalls::Remove(Member& call) {
  const absl::MutexLock lock(&mutex_);
  Erase(call);
}

void LiveCalls::Erase(Member& call) {
  const auto entry = calls_.extract(&call);
  if (!entry) return;
  places_.Add(entry.mapped().account, -1);
  unsent_bytes_.Add(entry.mapped().account, -entry.mapped().sending_bytes);
}

std::set<std::string> LiveCalls::peers() const {
  const absl::MutexLock lock(&mutex_);
  std::set<std::string> peers;
  for (const auto& [call, entry] : calls_) peers.insert(entry.peer);
  return peers;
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

absl::Status LiveCalls::CheckRoom(Account account) const {
  if (!places_.HasRoom(account, 1)) {
    const std::string message = absl::StrFormat(
        "the server has its limit of %d open calls (see --max-streams)", limits_.calls);
    return WithReason(absl::ResourceExhaustedError(message), reason::kTooManyCalls);
  }
  if (!unsent_bytes_.HasRoom(account, 0)) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "over %d MiB of replies are waiting for slow readers", limits_.unsent_bytes >> 20));
  }
  return absl::OkStatus();
}

bool LiveCalls::EvictStalled(absl::Time now) {
  const auto oldest = std::ranges::min_element(
      calls_, {}, [](const auto& call) { return call.second.sending_since; });
  if (oldest == calls_.end() || now - oldest->second.sending_since < limits_.stall) return false;
  oldest->first->Evict();
  Erase(*oldest->first);
  return true;
}

}  // namespace bitsift::serving
