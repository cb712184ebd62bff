// The types of binary and ternary models. A field f is the weight (f - 1) * d, from -1 to 2 times
// the scale. int2 goes from -2 to 1, so it holds the negatives, under a negated scale.
#pragma once

#include <span>

#include "server/checkpoint/gguf/types/fields.h"

namespace bitsift::checkpoint::blocks {

// Turns the fields that `target.codes` holds into int2.
inline void FinishTernary(uint16_t d, int64_t weights, const Target& target) {
  target.SetScale(d ^ 0x8000);
  for (uint8_t& code : std::span(target.codes, weights)) code = 3 - code;
}

// A set bit is d, and a clear one -d.
struct Q10 {
  static constexpr QuantFormat kFormat = {Codec::kInt2, 128};
  uint16_t d;
  Bytes<16> bits;

  void Write(const Target& target) const {
    AddFields<1, 1>(bits, target.codes);
    for (uint8_t& field : std::span(target.codes, kFormat.group_size)) field *= 2;
    FinishTernary(d, kFormat.group_size, target);
  }
};

struct Q20 {
  static constexpr QuantFormat kFormat = {Codec::kInt2, 64};
  uint16_t d;
  Bytes<16> fields;

  void Write(const Target& target) const {
    AddFields<2, 1>(fields, target.codes);
    FinishTernary(d, kFormat.group_size, target);
  }
};

struct Tq20 {
  static constexpr QuantFormat kFormat = {Codec::kInt2, 256};
  Bytes<64> fields;
  uint16_t d;

  void Write(const Target& target) const {
    AddFields<2, 32>(fields, target.codes);
    FinishTernary(d, kFormat.group_size, target);
  }
};

// A byte is a fraction of 256, whose digits in base 3 are fields. A run of bytes has the first
// digits of neighbouring weights, then the second digits of the next weights, and so on.
struct Tq10 {
  static constexpr QuantFormat kFormat = {Codec::kInt2, 256};
  Bytes<32> first;
  Bytes<16> second;
  Bytes<4> last;
  uint16_t d;

  void Write(const Target& target) const {
    uint8_t* field = target.codes;
    const auto add_digits = [&field](auto fractions, int digits) {
      for (int digit = 0; digit < digits; ++digit) {
        for (uint8_t& fraction : fractions) {
          *field++ = fraction * 3 / 256;
          fraction *= 3;
        }
      }
    };
    add_digits(first, 5);
    add_digits(second, 5);
    add_digits(last, 4);
    FinishTernary(d, kFormat.group_size, target);
  }
};

}  // namespace bitsift::checkpoint::blocks
