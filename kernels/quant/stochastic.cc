#include "kernels/quant/stochastic.h"

#include <algorithm>
#include <cmath>

namespace bitsift {

StochasticRounder::StochasticRounder(Codec codec) {
  const CodecInfo& info = InfoOf(codec);
  for (uint32_t code = 0; code < 1U << info.bits; ++code) {
    const float value = info.decode(code);
    const bool is_negative_zero = value == 0 && std::signbit(value);
    if (std::isfinite(value) && !is_negative_zero) points_.push_back({value, code});
  }
  std::ranges::sort(points_, {}, &Point::value);
}

float StochasticRounder::ScaleFor(std::span<const float> weights) const {
  const auto [lowest, highest] = std::ranges::minmax(weights);
  const float bottom = points_.front().value;
  const float top = points_.back().value;
  // An integer range is longer at the bottom, so turning it over may need a smaller scale.
  const float upright = std::max(lowest / bottom, highest / top);
  const float overturned = std::max(-highest / bottom, -lowest / top);
  return upright <= overturned ? upright : -overturned;
}

uint32_t StochasticRounder::Encode(float value, float draw) const {
  const auto above =
      std::ranges::upper_bound(points_.begin() + 1, points_.end() - 1, value, {}, &Point::value);
  const Point& below = above[-1];
  return draw * (above->value - below.value) < value - below.value ? above->code : below.code;
}

}  // namespace bitsift
