// A loop that is bound by memory reads nothing while its threads wait for each other. If they know
// what the next loop will read, they can bring the start of that into their caches meanwhile.
#pragma once

#include <array>
#include <cstddef>

namespace bitsift {

// A prefetch cannot fault, so a stream may run past its memory, or outlive that memory.
struct IdlePrefetch {
  struct Stream {
    const std::byte* next = nullptr;
    int step_bytes = 0;
  };

  // Fetches a little of each stream into the L2 cache, if there are steps left.
  void Step() {
    constexpr int kCacheLine = 64;
    if (steps == 0) return;
    --steps;
    for (Stream& stream : streams) {
      for (int i = 0; i < stream.step_bytes; i += kCacheLine)
        __builtin_prefetch(stream.next + i, 0, 2);
      stream.next += stream.step_bytes;
    }
  }

  std::array<Stream, 4> streams;
  int steps = 0;
};

// A kernel sets this for its own thread. ThreadPool calls Step each time that the thread spins.
inline thread_local constinit IdlePrefetch idle_prefetch;

}  // namespace bitsift
