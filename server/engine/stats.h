#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace bitsift::engine {

template <const auto& kBounds>
struct Histogram {
  // Adds `parts` equal values that make up `whole`.
  void Add(double whole, int parts = 1) {
    counts[std::ranges::lower_bound(kBounds, whole / parts) - kBounds.begin()] += parts;
    sum += whole;
  }

  std::array<int64_t, kBounds.size() + 1> counts = {};  // the last has no upper bound
  double sum = 0;
};

// From a GPU's step to a CPU's long reply.
inline constexpr std::array kSecondsBounds = {0.001, 0.0025, 0.005, 0.01,  0.025, 0.05,
                                              0.1,   0.25,   0.5,   1.0,   2.5,   5.0,
                                              10.0,  25.0,   50.0,  100.0, 250.0};
inline constexpr std::array kTokensBounds = {1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 1e2, 2e2, 5e2,
                                             1e3, 2e3, 5e3, 1e4,  2e4,  5e4,  1e5, 2e5};
using Seconds = Histogram<kSecondsBounds>;
using Lengths = Histogram<kTokensBounds>;

// How a reply ended: the values of FinishReason, and then those of a reply that is cut off.
inline constexpr std::array kEndings = {"stop", "length", "tool_calls", "cancelled", "error"};

struct SchedulerStats {
  int running = 0;
  int waiting = 0;
  int total_pages = 0;
  int used_pages = 0;        // held by requests
  int cached_pages = 0;      // held only by the prefix cache, and evictable
  int used_draft_pages = 0;  // in a draft runner's own pool

  // Totals since the start.
  int64_t steps = 0;
  int64_t preemptions = 0;
};

// Totals since the start. Times run from a request's arrival until a part is ready for its reader.
struct ReplyStats {
  // Of the requests that have finished, well or not.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;

  int64_t completion_tokens = 0;
  Seconds queued;
  Seconds first_token;
  Seconds between_tokens;
  // Of those that finished well.
  Seconds whole_request;
  Lengths prompt_lengths;
  Lengths reply_lengths;
  std::array<int64_t, kEndings.size()> endings = {};
};

struct EngineStats : SchedulerStats, ReplyStats {
  int64_t decoded_bytes = 0;
  double step_seconds = 0;  // in total
};

}  // namespace bitsift::engine
