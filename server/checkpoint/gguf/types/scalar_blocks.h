// The types that have a code for each weight. In the K-quants a super-block of 256 weights has
// groups with integer scales, which `d` multiplies, and perhaps integer mins, which `dmin`
// multiplies.
#pragma once

#include <algorithm>

#include "server/checkpoint/gguf/types/fields.h"

namespace bitsift::checkpoint::blocks {

struct Q40 {
  static constexpr QuantFormat kFormat = {Codec::kInt4, 32};
  uint16_t d;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Iq4Nl : Q40 {
  static constexpr QuantFormat kFormat = {Codec::kIq4, 32};
};

struct Q41 {
  static constexpr QuantFormat kFormat = {Codec::kInt4, 32, ScaleType::kF16, Shift::kOffset};
  uint16_t d;
  uint16_t offset;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    target.SetOffset(offset);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Q50 {
  static constexpr QuantFormat kFormat = {Codec::kInt5, 32};
  uint16_t d;
  Bytes<4> high;
  Bytes<16> low;

  void Write(const Target& target) const {
    target.SetScale(d);
    AddFields<4, 16>(low, target.codes);
    AddFields<1, 1, 4>(high, target.codes);
  }
};

struct Q51 {
  static constexpr QuantFormat kFormat = {Codec::kInt5, 32, ScaleType::kF16, Shift::kOffset};
  uint16_t d;
  uint16_t offset;
  Bytes<4> high;
  Bytes<16> low;

  void Write(const Target& target) const {
    Q50{d, high, low}.Write(target);
    target.SetOffset(offset);
  }
};

struct Q80 {
  static constexpr QuantFormat kFormat = {Codec::kInt8, 32};
  uint16_t d;
  Bytes<32> values;  // signed

  void Write(const Target& target) const {
    target.SetScale(d);
    std::ranges::transform(values, target.codes, [](uint8_t value) { return value ^ 0x80; });
  }
};

struct Mxfp4 {
  static constexpr QuantFormat kFormat = {Codec::kFp4, 32, ScaleType::kBf16};
  uint8_t exponent;
  Bytes<16> low;

  // The scale is 2^(exponent - 127), which at 0 is a subnormal bf16. An exponent of 255 is not
  // finite.
  void Write(const Target& target) const {
    target.SetScale(exponent == 0 ? 0x40 : exponent << 7);
    AddFields<4, 16>(low, target.codes);
  }
};

struct Nvfp4 {
  static constexpr QuantFormat kFormat = {Codec::kFp4, 16, ScaleType::kE4m3};
  static constexpr int kWeights = 64;
  Bytes<4> scales;
  Bytes<32> low;

  // A scale has no sign, and ggml reads E4M3's NaN as zero.
  void Write(const Target& target) const {
    for (int group = 0; group < 4; ++group)
      target.SetSubScale(group, scales[group] == 0x7F ? 0 : scales[group] & 0x7F);
    AddFields<4, 8>(low, target.codes);
  }
};

struct Q2K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt2, 16, Shift::kOffset);
  Bytes<16> scales_and_mins;
  Bytes<64> low;
  uint16_t d;
  uint16_t dmin;

  void Write(const Target& target) const {
    target.SetSpanFactors(d, dmin);
    for (int group = 0; group < 16; ++group) {
      target.SetSubScale(group, scales_and_mins[group] & 15);
      target.SetSubOffset(group, scales_and_mins[group] >> 4);
    }
    AddFields<2, 32>(low, target.codes);
  }
};

struct Q3K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt3, 16);
  Bytes<32> high;
  Bytes<64> low;
  Bytes<8> scales_low;
  Bytes<4> scales_high;
  uint16_t d;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    Bytes<16> scales;
    AddFields<4, 8>(scales_low, scales.data());
    AddFields<2, 4, 4>(scales_high, scales.data());
    for (int group = 0; group < 16; ++group) target.SetSubScale(group, scales[group] - 32);
    AddFields<2, 32>(low, target.codes);
    AddFields<1, 32, 2>(high, target.codes);
  }
};

struct Q4K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt4, 32, Shift::kOffset);
  uint16_t d;
  uint16_t dmin;
  // Eight scales and eight mins of six bits. Bytes 0-3 and 4-7 have the first four scales and mins
  // in their low six bits. The last four of each have their low bits in the nibbles of bytes 8-11,
  // and their top two bits at the top of bytes 0-7.
  Bytes<12> scales_and_mins;
  Bytes<128> low;

  void Write(const Target& target) const {
    target.SetSpanFactors(d, dmin);
    for (int i = 0; i < 4; ++i) {
      target.SetSubScale(i, scales_and_mins[i] & 63);
      target.SetSubOffset(i, scales_and_mins[i + 4] & 63);
      target.SetSubScale(i + 4, (scales_and_mins[i + 8] & 15) | scales_and_mins[i] >> 6 << 4);
      target.SetSubOffset(i + 4, scales_and_mins[i + 8] >> 4 | scales_and_mins[i + 4] >> 6 << 4);
    }
    AddFields<4, 32>(low, target.codes);
  }
};

struct Q5K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt5, 32, Shift::kOffset);
  uint16_t d;
  uint16_t dmin;
  Bytes<12> scales_and_mins;
  Bytes<32> high;
  Bytes<128> low;

  void Write(const Target& target) const {
    Q4K{d, dmin, scales_and_mins, low}.Write(target);
    AddFields<1, 32, 4>(high, target.codes);
  }
};

struct Q6K {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt6, 16);
  Bytes<128> low;
  Bytes<64> high;
  Bytes<16> scales;  // signed
  uint16_t d;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    std::memcpy(target.scales, scales.data(), scales.size());
    AddFields<4, 64>(low, target.codes);
    AddFields<2, 32, 4>(high, target.codes);
  }
};

struct Iq4Xs {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kIq4, 32);
  uint16_t d;
  Bytes<2> scales_high;
  Bytes<4> scales_low;
  Bytes<128> low;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    Bytes<8> scales;
    AddFields<4, 1>(scales_low, scales.data());
    AddFields<2, 1, 4>(scales_high, scales.data());
    for (int group = 0; group < 8; ++group) target.SetSubScale(group, scales[group] - 32);
    AddFields<4, 16>(low, target.codes);
  }
};

}  // namespace bitsift::checkpoint::blocks
