#pragma once

#include <cstdint>

namespace bitsift {

struct EngineStats {
  int running = 0;
  int waiting = 0;
  int total_pages = 0;
  int used_pages = 0;    // held by requests
  int cached_pages = 0;  // held only by the prefix cache, and evictable

  // Totals since the start.
  int64_t steps = 0;
  int64_t preemptions = 0;
  // Totals of the usage of the requests that have finished, well or not.
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t completion_tokens = 0;
};

}  // namespace bitsift
