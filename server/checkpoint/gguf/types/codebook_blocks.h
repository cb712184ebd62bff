// The IQ1, IQ2 and IQ3 types, whose blocks index runs of weights in a codebook. Each is widened to
// a code for every weight, so that no kernel needs the codebooks. A group's scale is `d` times an
// odd number, and a power of two that is left over becomes the row's factor: folded into `d`, it
// could underflow.
#pragma once

#include <bit>

#include "server/checkpoint/gguf/types/codebooks.h"
#include "server/checkpoint/gguf/types/fields.h"

namespace bitsift::checkpoint::blocks {

constexpr int OddScale(int field) { return 2 * field + 1; }

// Seven signs are stored, and the eighth makes the number of negative weights even.
constexpr uint32_t WithParity(uint32_t signs) { return signs | std::popcount(signs) % 2 << 7; }

// Of a group of 32 weights: seven signs for each run of eight, and then the scale.
struct SignsAndScale {
  uint32_t Signs(int run) const {
    return WithParity((low | uint32_t{high} << 16) >> 7 * run & 127);
  }
  int Scale() const { return OddScale(high >> 12); }

  uint16_t low;
  uint16_t high;
};

// Writes the codes of an entry of `Run` weights. A weight's code is `zero`, plus or minus what
// `magnitudes` has for its field. A set bit of `signs` is a minus.
template <int Run, size_t Values>
void WriteRun(uint16_t entry, uint32_t signs, const Bytes<Values>& magnitudes, int zero,
              uint8_t* codes) {
  constexpr int kBits = 16 / Run;
  for (int i = 0; i < Run; ++i) {
    const int magnitude = magnitudes[entry >> kBits * i & ((1 << kBits) - 1)];
    codes[i] = (signs >> i & 1) != 0 ? zero - magnitude : zero + magnitude;
  }
}

// A weight is the scale times -1, 0 or 1, moved up or down by an eighth.
struct Iq1S {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt2, 32, Shift::kOffset);
  static constexpr float kRowFactor = 0.125F;
  uint16_t d;
  Bytes<32> low;
  // Three more bits of each of four indexes, three of the scale, and one for a move down.
  std::array<uint16_t, 8> groups;

  // In eighths, a move up gives 8 * code - 7. A move down is the mirror image of that, whose offset
  // of 7 times the scale fits a byte where one of -9 would not.
  void Write(const Target& target) const {
    target.span_factors[0] = target.span_factors[1] = d;
    for (int group = 0; group < 8; ++group) {
      const bool down = groups[group] >> 15 != 0;
      const int scale = OddScale(groups[group] >> 12 & 7) * (down ? -1 : 1);
      target.SetSubScale(group, 8 * scale);
      target.SetSubOffset(group, -7 * scale);
      for (int run = 4 * group; run < 4 * group + 4; ++run) {
        const int index = low[run] | (groups[group] >> run % 4 * 3 & 7) << 8;
        WriteRun<8>(kIq1Codebook[index], down ? 255 : 0, Bytes<3>{0, 1, 2}, down ? 2 : 0,
                    target.CodesAt(8 * run));
      }
    }
  }
};

// Here each run of eight has its own move, which no group's offset can follow.
struct Iq1M {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt5, 16);
  static constexpr float kRowFactor = 0.125F;
  Bytes<32> low;
  Bytes<16> high;                  // for each run, three more bits of its index and a move down
  std::array<uint16_t, 4> scales;  // four scales of three bits, and a quarter of `d`

  void Write(const Target& target) const {
    target.span_factors[0] =
        scales[0] >> 12 | scales[1] >> 12 << 4 | scales[2] >> 12 << 8 | scales[3] >> 12 << 12;
    for (int group = 0; group < 16; ++group)
      target.SetSubScale(group, OddScale(scales[group / 4] >> group % 4 * 3 & 7));
    for (int run = 0; run < 32; ++run) {
      const int field = Nibble(high, run);
      const int lowest = 16 - 8 + (field >= 8 ? -1 : 1);
      WriteRun<8>(kIq1Codebook[low[run] | (field & 7) << 8], 0, Bytes<3>{0, 8, 16}, lowest,
                  target.CodesAt(8 * run));
    }
  }
};

// In kIq2, the codes of 8, 25 and 43 follow that of zero, and their negatives lead up to it.
inline void WriteIq2Run(uint16_t entry, uint32_t signs, uint8_t* codes) {
  WriteRun<8>(entry, signs, Bytes<3>{1, 2, 3}, 4, codes);
}

struct Iq2Xxs {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kIq2, 32);
  static constexpr float kRowFactor = 0.125F;
  struct Group {
    Bytes<4> indexes;
    SignsAndScale rest;
  };
  uint16_t d;
  std::array<Group, 8> groups;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    for (int group = 0; group < 8; ++group) {
      const auto& [indexes, rest] = groups[group];
      target.SetSubScale(group, rest.Scale());
      for (int run = 0; run < 4; ++run) {
        WriteIq2Run(kIq2XxsCodebook[indexes[run]], rest.Signs(run),
                    target.CodesAt(32 * group + 8 * run));
      }
    }
  }
};

struct Iq2Xs {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kIq2, 16);
  static constexpr float kRowFactor = 0.125F;
  uint16_t d;
  std::array<uint16_t, 32> runs;  // nine bits of an index, and seven signs
  Bytes<8> scales;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    for (int group = 0; group < 16; ++group)
      target.SetSubScale(group, OddScale(Nibble(scales, group)));
    for (int run = 0; run < 32; ++run) {
      WriteIq2Run(kIq2XsCodebook[runs[run] & 511], WithParity(runs[run] >> 9),
                  target.CodesAt(8 * run));
    }
  }
};

struct Iq2S {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kIq2, 16);
  static constexpr float kRowFactor = 0.125F;
  uint16_t d;
  Bytes<32> low;
  Bytes<32> signs;
  Bytes<8> high;  // two more bits of each index
  Bytes<8> scales;

  void Write(const Target& target) const {
    target.span_factors[0] = d;
    for (int group = 0; group < 16; ++group)
      target.SetSubScale(group, OddScale(Nibble(scales, group)));
    for (int run = 0; run < 32; ++run) {
      const int index = low[run] | (high[run / 4] >> run % 4 * 2 & 3) << 8;
      WriteIq2Run(kIq2SCodebook[index], signs[run], target.CodesAt(8 * run));
    }
  }
};

struct Iq3Xxs {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt6, 32);
  static constexpr float kRowFactor = 0.5F;
  uint16_t d;
  Bytes<64> indexes;
  std::array<SignsAndScale, 8> groups;

  void Write(const Target& target) const {
    constexpr Bytes<8> kHalves = {2, 6, 10, 14, 18, 22, 26, 31};
    target.span_factors[0] = d;
    for (int group = 0; group < 8; ++group) target.SetSubScale(group, groups[group].Scale());
    for (int run = 0; run < 64; ++run) {
      const uint32_t signs = groups[run / 8].Signs(run / 2 % 4) >> run % 2 * 4;
      WriteRun<4>(kIq3XxsCodebook[indexes[run]], signs, kHalves, 32, target.CodesAt(4 * run));
    }
  }
};

struct Iq3S {
  static constexpr QuantFormat kFormat = TwoLevel(Codec::kInt5, 32);
  uint16_t d;
  Bytes<64> low;
  Bytes<8> high;  // one more bit of each index
  Bytes<32> signs;
  Bytes<4> scales;

  void Write(const Target& target) const {
    constexpr Bytes<8> kOdd = {1, 3, 5, 7, 9, 11, 13, 15};
    target.span_factors[0] = d;
    for (int group = 0; group < 8; ++group)
      target.SetSubScale(group, OddScale(Nibble(scales, group)));
    for (int run = 0; run < 64; ++run) {
      const int index = low[run] | (high[run / 8] >> run % 8 & 1) << 8;
      WriteRun<4>(kIq3SCodebook[index], Nibble(signs, run), kOdd, 16, target.CodesAt(4 * run));
    }
  }
};

}  // namespace bitsift::checkpoint::blocks
