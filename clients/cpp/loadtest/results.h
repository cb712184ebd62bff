// What a run measures. Times come in as seconds since its start; nothing here reads a clock.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "clients/cpp/loadtest/histogram.h"

namespace bitsift {

// One request so far.
struct RequestTrace {
  double start = 0;  // the intended one
  double last_token = 0;
  int64_t new_tokens = 0;
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t accepted_draft_tokens = 0;
  int64_t wanted_tokens = 0;  // if the reply was to have a fixed length
  bool is_later_turn = false;
  bool finished = false;  // a finish reason has come
  bool guessed_tokens = false;
  std::optional<int> http_status;  // 0 if no status line came; nothing if none was due
};

struct LoadResults {
  struct Failures {
    int64_t count = 0;
    std::string first_message;
  };

  // For a lone request, or a chat's first. `planned` is the number of those in a run at a rate, and
  // 0 in any other.
  RequestTrace Start(double intended, double now, int64_t planned);
  RequestTrace StartLaterTurn(double intended, double now);
  // A message with `count` tokens has come.
  void AddTokens(RequestTrace& trace, int64_t count, double now);
  void End(const RequestTrace& trace, const absl::Status& status, double now);

  int64_t Open() const { return sent - completed - rejected - failed - cancelled; }
  double PerSecond(int64_t count) const { return seconds > 0 ? count / seconds : 0; }

  // Whether the open requests grew, from the middle third of the arrivals to the last, by more than
  // a tenth of what arrived meanwhile. A queue can hide too high a rate for the length of a run.
  bool FellBehind() const;

  int64_t sent = 0;
  int64_t completed = 0;
  int64_t rejected = 0;                      // RESOURCE_EXHAUSTED, before any token
  int64_t cancelled = 0;                     // by an interruption
  int64_t failed = 0;                        // all the others
  std::map<std::string, Failures> failures;  // by the name of a code, "HTTP 500" or "NO_STATUS"
  std::string first_rejection;               // its message
  std::map<int, int64_t> http_statuses;
  int64_t no_status = 0;  // HTTP requests that failed before any status line
  int64_t resent = 0;
  int64_t chats = 0;  // a lone request is a chat of one turn
  int64_t completed_chats = 0;
  int64_t peak_open = 0;
  bool interrupted = false;
  double seconds = 0;

  int64_t new_tokens = 0;  // of requests that did not fail
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t accepted_draft_tokens = 0;
  int64_t short_replies = 0;  // completed with fewer tokens than were wanted
  int64_t without_usage = 0;  // completed with tokens that had to be guessed

  Histogram ttft;
  Histogram later_ttft;      // of the turns after a chat's first, which `ttft` has too
  Histogram itl;             // the wait for a message is shared evenly among its tokens
  double longest_pause = 0;  // between two messages of a stream, not shared
  Histogram total;           // of completed requests
  Histogram refusal;
  Histogram send_lag;  // from the intended start to the real one

  struct Third {
    int64_t arrivals = 0;
    int64_t open = 0;  // summed over the arrivals
  };
  std::array<Third, 3> thirds;
};

}  // namespace bitsift
