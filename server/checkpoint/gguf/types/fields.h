// What the block structs share. Each is a block as the file has it, with `kFormat`, our format for
// its values, and `Write`. `d` is a block's scale, in f16.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/quant/codec.h"

namespace bitsift::checkpoint::blocks {

template <size_t Size>
using Bytes = std::array<uint8_t, Size>;

constexpr QuantFormat TwoLevel(Codec codec, int group_size, Shift shift = Shift::kNone) {
  return {codec, group_size, ScaleType::kTwoLevel, shift};
}

// Where a block's parts go in a row of a QuantMatrix.
struct Target {
  uint8_t* codes;
  std::byte* scales;
  std::byte* shifts;
  uint16_t* span_factors;

  uint8_t* CodesAt(int column) const { return codes + column; }
  void SetScale(uint16_t bits) const { std::memcpy(scales, &bits, sizeof(bits)); }
  void SetOffset(uint16_t bits) const { std::memcpy(shifts, &bits, sizeof(bits)); }
  void SetSubScale(int group, int scale) const { scales[group] = static_cast<std::byte>(scale); }
  void SetSubOffset(int group, int offset) const { shifts[group] = static_cast<std::byte>(offset); }

  // GGUF subtracts dmin times a group's min and a QuantMatrix adds, so the sign of dmin is flipped.
  void SetSpanFactors(uint16_t d, uint16_t dmin) const {
    span_factors[0] = d;
    span_factors[1] = dmin ^ 0x8000;
  }
};

// Unpacks fields of `Bits` bits into `codes`, at bit `At` of each code. A run of `Run` bytes has
// the fields of `Run` neighbouring codes in its lowest bits, those of the next `Run` codes in the
// bits above, and so on.
template <int Bits, int Run, int At = 0, size_t Size>
void AddFields(const std::array<uint8_t, Size>& bytes, uint8_t* __restrict codes) {
  for (size_t start = 0; start < Size; start += Run) {
    for (int shift = 0; shift < 8; shift += Bits, codes += Run) {
      for (int i = 0; i < Run; ++i) {
        const int field = bytes[start + i] >> shift & ((1 << Bits) - 1);
        codes[i] = (At == 0 ? 0 : codes[i]) | field << At;
      }
    }
  }
}

template <size_t Size>
int Nibble(const Bytes<Size>& bytes, int index) {
  return bytes[index / 2] >> index % 2 * 4 & 15;
}

}  // namespace bitsift::checkpoint::blocks
