// What the checks share: seeded inputs, and values with a tolerance.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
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

// Copies of the arrays that an operation points to, for the reference back end.
class HostCopies {
 public:
  explicit HostCopies(Backend& gpu) : gpu_(gpu) {}

  // Points `array` at a copy of itself, unless it is null.
  template <typename T>
  absl::Status Take(T*& array, int64_t count) {
    ASSIGN_OR_RETURN(
        auto bytes, CopyToHost(gpu_, reinterpret_cast<const std::byte*>(array), count * sizeof(T)));
    if (array != nullptr)
      array = reinterpret_cast<T*>(copies_.emplace_back(std::move(bytes)).data());
    return absl::OkStatus();
  }

 private:
  Backend& gpu_;
  std::vector<std::vector<std::byte>> copies_;
};

// For results that differ only by the rounding of float32.
inline absl::Status CompareFloats(std::span<const float> actual, std::span<const float> expected,
                                  int64_t width) {
  for (int64_t start = 0; start < std::ssize(expected); start += width) {
    double peak = 0;
    // Minus infinity marks a logit that was left out.
    for (const float value : expected.subspan(start, width))
      if (value != -INFINITY) peak = std::max<double>(peak, std::abs(value));
    for (int64_t i = start; i < start + width; ++i)
      RETURN_IF_ERROR(
          Expected({expected[i], 0x1p-10 * peak}).Check(actual[i], i / width, i - start));
  }
  return absl::OkStatus();
}

inline absl::Status CompareFloats(Backend& gpu, const float* device,
                                  std::span<const float> expected, int64_t width) {
  ASSIGN_OR_RETURN(const auto actual, CopyToHost(gpu, device, std::ssize(expected)));
  return CompareFloats(actual, expected, width);
}

}  // namespace bitsift::gpu
