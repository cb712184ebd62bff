#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/time/time.h"

namespace bitsift::engine {

// A histogram.
struct Durations {
  // In seconds, from a GPU's step to a CPU's long reply.
  static constexpr std::array kUpperBounds = {0.001, 0.0025, 0.005, 0.01,  0.025, 0.05,
                                              0.1,   0.25,   0.5,   1.0,   2.5,   5.0,
                                              10.0,  25.0,   50.0,  100.0, 250.0};

  // Adds `parts` equal durations that make up `whole`.
  void Add(absl::Duration whole, int parts = 1) {
    const double value = absl::ToDoubleSeconds(whole);
    counts[std::ranges::lower_bound(kUpperBounds, value / parts) - kUpperBounds.begin()] += parts;
    seconds += value;
  }

  std::array<int64_t, kUpperBounds.size() + 1> counts = {};  // the last has no upper bound
  double seconds = 0;
};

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

// Totals since the start. Times run from Submit until a part is ready for its reader.
struct ReplyStats {
  // Of the requests that have finished, well or not.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;

  int64_t completion_tokens = 0;
  Durations first_token;
  Durations between_tokens;
  Durations whole_request;  // of those that finished well
};

struct EngineStats : SchedulerStats, ReplyStats {
  int64_t decoded_bytes = 0;
};

}  // namespace bitsift::engine
