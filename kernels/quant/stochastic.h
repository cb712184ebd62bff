#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quant/codec.h"

namespace bitsift {

// Rounds to one of the two values of a quantized codec that lie around a number, with chances that
// make the mean of the result that number.
class StochasticRounder {
 public:
  explicit StochasticRounder(Codec codec);

  // A scale that brings all the weights within the codec's range, as clipping would bias them.
  float ScaleFor(std::span<const float> weights) const;

  // `draw` is uniform in [0, 1).
  uint32_t Encode(float value, float draw) const;

 private:
  struct Point {
    float value;
    uint32_t code;
  };

  std::vector<Point> points_;  // finite, and ascending
};

}  // namespace bitsift
