// Conversions between float and the narrow floating-point types, in plain scalar code.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

namespace bitsift {

// A sign, an exponent biased in the IEEE way, and a mantissa, with subnormals. Infinity and NaN
// are left to each type, as their encodings differ.
template <int ExponentBits, int MantissaBits>
struct Minifloat {
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;
  static constexpr uint32_t kSign = 1U << (ExponentBits + MantissaBits);
  static constexpr int kShift = 23 - MantissaBits;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr float kSmallestNormal = std::bit_cast<float>(kRebias + (1U << 23));
  static constexpr float kSubnormalStep = kSmallestNormal / (1 << MantissaBits);

  static float Decode(uint32_t code) {
    const uint32_t rest = code & (kSign - 1);
    const float magnitude = rest >> MantissaBits != 0
                                ? std::bit_cast<float>((rest << kShift) + kRebias)
                                : static_cast<float>(rest) * kSubnormalStep;
    return (code & kSign) != 0 ? -magnitude : magnitude;
  }

  // Rounds to nearest, ties to even. Larger values than `largest_code` holds give that code.
  static uint32_t Encode(float value, uint32_t largest_code) {
    const uint32_t sign = std::signbit(value) ? kSign : 0;
    const float magnitude = std::abs(value);
    if (magnitude < kSmallestNormal) {
      return sign | static_cast<uint32_t>(std::nearbyint(magnitude / kSubnormalStep));
    }
    const uint32_t bits = std::bit_cast<uint32_t>(magnitude) - kRebias;
    const uint32_t half_step = (1U << (kShift - 1)) - 1 + (bits >> kShift & 1);
    return sign | std::min((bits + half_step) >> kShift, largest_code);
  }
};

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

inline float F16ToFloat(uint16_t bits) {
  if ((bits & 0x7C00) != 0x7C00) return Minifloat<5, 10>::Decode(bits);
  if ((bits & 0x03FF) != 0) return kNan;
  return (bits & 0x8000) != 0 ? -kInfinity : kInfinity;
}

inline uint16_t FloatToF16(float value) {
  return std::isnan(value) ? 0x7E00 : Minifloat<5, 10>::Encode(value, 0x7C00);
}

inline float Bf16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t FloatToBf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// FP8 E4M3 as the hardware has it: no infinity, one NaN of each sign, and 448 at most.
inline float E4m3ToFloat(uint8_t bits) {
  return (bits & 0x7F) == 0x7F ? kNan : Minifloat<4, 3>::Decode(bits);
}

inline uint8_t FloatToE4m3(float value) {
  return std::isnan(value) ? 0x7F : Minifloat<4, 3>::Encode(value, 0x7E);
}

// FP8 E5M2 is the upper byte of an f16. Conversion saturates at 57,344, as the hardware's does.
inline float E5m2ToFloat(uint8_t bits) { return F16ToFloat(bits << 8); }

inline uint8_t FloatToE5m2(float value) {
  return std::isnan(value) ? 0x7E : Minifloat<5, 2>::Encode(value, 0x7B);
}

}  // namespace bitsift
