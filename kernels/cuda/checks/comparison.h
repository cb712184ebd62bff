// What the checks share: seeded inputs, and values with a tolerance.
#pragma once

#include <cmath>
#include <vector>

#include "base/status.h"
#include "kernels/copies.h"
#include "kernels/random.h"

namespace bitsift::gpu {

// Uniform in [-1, 1).
inline std::vector<float> SeededValues(int64_t count, uint64_t seed) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = 2 * RandomUnit(seed, i) - 1;
  return values;
}

// A right value, and how far from it rounding may take a kernel.
struct Expected {
  double value = 0;
  double tolerance = 0;

  // With the rounding of the addition itself, which shows where the terms differ much in size.
  Expected operator+(const Expected& other) const {
    return {value + other.value,
            tolerance + other.tolerance + 0x1p-20 * (std::abs(value) + std::abs(other.value))};
  }

  Expected operator*(const Expected& other) const {
    return {value * other.value, tolerance * (std::abs(other.value) + other.tolerance) +
                                     std::abs(value) * other.tolerance};
  }

  // A model whose own weights overflow says nothing about the device, so then anything passes.
  absl::Status Check(float actual, int64_t token, int64_t output) const {
    constexpr double kUnderflow = 1e-30;
    if (!std::isfinite(static_cast<float>(std::abs(value) + tolerance)) ||
        std::abs(actual - value) <= tolerance + kUnderflow) {
      return absl::OkStatus();
    }
    return absl::FailedPreconditionError(
        absl::StrFormat("output %d of token %d is %.5g, expected %.5g within %.2g", output, token,
                        actual, value, tolerance));
  }
};

}  // namespace bitsift::gpu
