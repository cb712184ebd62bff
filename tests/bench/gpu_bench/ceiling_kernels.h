// Kernels that each use one resource of a GPU, and nothing else.
#pragma once

#include "kernels/cuda/runtime/gpu.h"

namespace bitsift::bench {

inline constexpr int kReadThreads = 256;
inline constexpr int kLoadBytes = 16;
inline constexpr int kLineWords = 32;

// Fills memory with random words, but for the first of each line, which is the index of another
// line. `lines` is a power of two, and the indexes make one cycle through them all.
void LaunchLinkLines(const gpu::Queue& queue, unsigned* words, unsigned lines);

// Follows the indexes from line `*cursor`, one load at a time, and leaves the cursor where it ends.
void LaunchChase(const gpu::Queue& queue, const unsigned* words, int hops, unsigned* cursor);

struct Reading {
  int blocks = 0;
  int loads = 0;   // that a thread has in flight: 1, 2, 4, 8 or 16
  int rounds = 0;  // of all threads' loads, along the memory
  int passes = 0;  // over the same memory

  int64_t pass_bytes() const {
    return int64_t{blocks} * kReadThreads * loads * kLoadBytes * rounds;
  }
};

// `sink` is practically never written: it keeps the loads from being optimized away.
void LaunchRead(const gpu::Queue& queue, const unsigned* words, const Reading& reading,
                unsigned* sink);

// A block for each multiprocessor, which only waits for the kernel before it.
void LaunchEmpty(const gpu::Queue& queue);

// One thread stores and fences, or adds atomically, each time after the last is done.
void LaunchFences(const gpu::Queue& queue, unsigned* word, int count);
void LaunchAtomics(const gpu::Queue& queue, unsigned* word, int count);

}  // namespace bitsift::bench
