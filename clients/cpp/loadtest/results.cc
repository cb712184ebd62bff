#include "clients/cpp/loadtest/results.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace bitsift {
namespace {

constexpr double kMs = 1000;

std::string KindOfFailure(const RequestTrace& trace, const absl::Status& status) {
  if (trace.http_status == 0 && !absl::IsDeadlineExceeded(status)) return "NO_STATUS";
  if (trace.http_status > 200) return absl::StrCat("HTTP ", *trace.http_status);
  return absl::StatusCodeToString(status.code());
}

RequestTrace CountStart(double intended, double now, LoadResults& results) {
  ++results.sent;
  results.peak_open = std::max(results.peak_open, results.Open());
  results.send_lag.Add((now - intended) * kMs);
  return {.start = intended};
}

}  // namespace

RequestTrace LoadResults::Start(double intended, double now, int64_t planned) {
  if (chats < planned) {
    Third& third = thirds[chats * 3 / planned];
    ++third.arrivals;
    third.open += Open();
  }
  ++chats;
  return CountStart(intended, now, *this);
}

RequestTrace LoadResults::StartLaterTurn(double intended, double now) {
  RequestTrace trace = CountStart(intended, now, *this);
  trace.is_later_turn = true;
  return trace;
}

void LoadResults::AddTokens(RequestTrace& trace, int64_t count, double now) {
  if (count == 0) return;
  if (trace.new_tokens == 0) {
    ttft.Add((now - trace.start) * kMs);
    if (trace.is_later_turn) later_ttft.Add((now - trace.start) * kMs);
  } else {
    const double pause = (now - trace.last_token) * kMs;
    itl.Add(pause / count, count);
    longest_pause = std::max(longest_pause, pause);
  }
  trace.new_tokens += count;
  trace.last_token = now;
}

void LoadResults::End(const RequestTrace& trace, const absl::Status& status, double now) {
  seconds = std::max(seconds, now);
  if (trace.http_status > 0) ++http_statuses[*trace.http_status];
  if (status.ok() && trace.finished) {
    ++completed;
    total.Add((now - trace.start) * kMs);
    new_tokens += trace.new_tokens;
    prompt_tokens += trace.prompt_tokens;
    cached_tokens += trace.cached_tokens;
    accepted_draft_tokens += trace.accepted_draft_tokens;
    if (trace.guessed_tokens) {
      ++without_usage;
    } else if (trace.new_tokens < trace.wanted_tokens) {
      ++short_replies;
    }
  } else if (absl::IsResourceExhausted(status) && trace.new_tokens == 0) {
    if (rejected++ == 0) first_rejection = std::string(status.message());
    refusal.Add((now - trace.start) * kMs);
  } else if (absl::IsCancelled(status) && interrupted) {
    ++cancelled;
    new_tokens += trace.new_tokens;
  } else {
    ++failed;
    if (trace.http_status == 0) ++no_status;
    const absl::Status cause =
        status.ok() ? absl::DataLossError("the stream ended with no finish reason") : status;
    Failures& alike = failures[KindOfFailure(trace, cause)];
    if (alike.count++ == 0) alike.first_message = std::string(cause.message());
  }
}

bool LoadResults::FellBehind() const {
  constexpr double kNoise = 4;  // requests
  const Third& middle = thirds[1];
  const Third& last = thirds[2];
  if (middle.arrivals == 0 || last.arrivals == 0) return false;
  const double growth = 1.0 * last.open / last.arrivals - 1.0 * middle.open / middle.arrivals;
  return growth > std::max(kNoise, 0.1 * last.arrivals);
}

}  // namespace bitsift
