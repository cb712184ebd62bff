// Random numbers as a pure function of a seed and an index, so that a draw does not depend on the
// draws of other requests, and every back end makes the same one.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BITSIFT_HOST_DEVICE __host__ __device__
#else
#define BITSIFT_HOST_DEVICE
#endif

namespace bitsift {

// SplitMix64's finalizer.
BITSIFT_HOST_DEVICE constexpr uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

BITSIFT_HOST_DEVICE constexpr uint64_t RandomBits(uint64_t seed, uint64_t index) {
  return MixBits(MixBits(seed) + (index + 1) * 0x9E3779B97F4A7C15);
}

// Uniform in [0, 1).
BITSIFT_HOST_DEVICE constexpr float RandomUnit(uint64_t seed, uint64_t index) {
  return static_cast<float>(RandomBits(seed, index) >> 40) * 0x1p-24F;
}

}  // namespace bitsift
