#include "server/serving/calls/key_ledger.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/refusal.h"

namespace bitsift::serving {
namespace {

constexpr const char* kRetryAfterPayload = "bitsift/retry-after";

absl::Status CheckRate(double level, int64_t per_minute, const char* unit) {
  const double excess = level + 1 - per_minute;
  if (per_minute == 0 || excess <= 0) return absl::OkStatus();
  const auto seconds = static_cast<int64_t>(std::ceil(60 * excess / per_minute));
  absl::Status refusal = absl::ResourceExhaustedError(absl::StrFormat(
      "this key has used its %d %s a minute; try again in %d s", per_minute, unit, seconds));
  refusal.SetPayload(kRetryAfterPayload, absl::Cord(absl::StrCat(seconds)));
  return WithReason(refusal, reason::kKeyLimit);
}

}  // namespace

int64_t RetryAfterSeconds(const absl::Status& refusal) {
  int64_t seconds = 0;
  const std::string text(refusal.GetPayload(kRetryAfterPayload).value_or(absl::Cord()));
  // A place in the queue opens whenever a reply ends. Clients add their own jitter and back off.
  return absl::SimpleAtoi(text, &seconds) ? seconds : 1;
}

void KeyLedger::Bucket::Drain(int64_t per_minute, absl::Time now) {
  const double minutes = std::max(absl::ToDoubleMinutes(now - time), 0.0);
  level = per_minute == 0 ? 0 : std::max(level - minutes * per_minute, 0.0);
  time = now;
}

absl::Status KeyLedger::Open(const KeyHolder& key, absl::Time now) {
  if (key.name.empty()) return absl::OkStatus();
  const KeyLimits& limits = key.limits;
  const MutexLock lock(mutex_);
  Entry& entry = entries_[key.name];
  entry.requests.Drain(limits.requests_per_minute, now);
  entry.tokens.Drain(limits.tokens_per_minute, now);
  absl::Status room = CheckRate(entry.tokens.level, limits.tokens_per_minute, "tokens");
  room.Update(CheckRate(entry.requests.level, limits.requests_per_minute, "requests"));
  if (!room.ok()) return room;
  if (limits.max_calls > 0 && entry.totals.open_calls >= limits.max_calls) {
    return WithReason(absl::ResourceExhaustedError(absl::StrFormat(
                          "this key has its limit of %d open calls", limits.max_calls)),
                      reason::kKeyLimit);
  }
  ++entry.requests.level;
  ++entry.totals.open_calls;
  return absl::OkStatus();
}

void KeyLedger::Close(const KeyHolder& key) {
  if (key.name.empty()) return;
  const MutexLock lock(mutex_);
  --entries_[key.name].totals.open_calls;
}

void KeyLedger::Record(const KeyHolder& key, absl::StatusCode code, const engine::Usage& usage,
                       absl::Time now) {
  if (key.name.empty()) return;
  const MutexLock lock(mutex_);
  Entry& entry = entries_[key.name];
  ++entry.totals.endings[code];
  entry.totals.prompt_tokens += usage.prompt_tokens;
  entry.totals.completion_tokens += usage.completion_tokens;
  entry.tokens.Drain(key.limits.tokens_per_minute, now);
  entry.tokens.level += usage.prompt_tokens + usage.completion_tokens;
}

std::map<std::string, KeyLedger::Totals> KeyLedger::totals() const {
  const MutexLock lock(mutex_);
  std::map<std::string, Totals> all;
  for (const auto& [name, entry] : entries_) all.emplace(name, entry.totals);
  return all;
}

}  // namespace bitsift::serving
