// Any processor, through the compiler's vector types. Include simd.h, which says what each
// function does.
#pragma once

#include "kernels/quant/float_formats.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline constexpr int kFloatTileTokens = 4;
inline constexpr int kIntegerTileTokens = 2;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

template <typename Code>
Floats DecodeEach(const void* from, auto decode) {
  const auto codes = Load<std::array<Code, kLanes>>(from);
  return Floats{decode(codes[0]), decode(codes[1]), decode(codes[2]), decode(codes[3])};
}

inline Floats LoadF16(const void* from) { return DecodeEach<uint16_t>(from, F16ToFloat); }

inline void StoreF16(Floats values, void* to) {
  std::array<uint16_t, kLanes> codes;
  for (int i = 0; i < kLanes; ++i) codes[i] = FloatToF16(values[i]);
  Store(codes, to);
}

inline Floats LoadBf16(const void* from) { return DecodeEach<uint16_t>(from, Bf16ToFloat); }

inline Floats LoadE4m3AsF16(const void* from) {
  return DecodeEach<uint8_t>(from, E4m3ToFloat) / float{kE4m3OverF16};
}

inline void StoreBytes(const Ints* values, int8_t* to) {
  for (int i = 0; i < kBlockColumns; ++i) to[i] = values[i / kLanes][i % kLanes];
}

// Multiplies in 16 bits, which every vector unit can: a product is at most 255 * 127.
template <int Bits>
struct ShortDot {
  static Ints AddPairs(Shorts values) { return (Ints(values) << 16 >> 16) + (Ints(values) >> 16); }

  static Ints Add(Ints sums, Ints codes, Ints inputs) {
    const Shorts even = (Shorts(codes) & 0xFF) * (Shorts(inputs) << 8 >> 8);
    const Shorts odd = (Shorts(codes) >> 8 & 0xFF) * (Shorts(inputs) >> 8);
    return sums + (Bits == 4 ? AddPairs(even + odd) : AddPairs(even) + AddPairs(odd));
  }
  static Ints Finish(Ints sums, int32_t input_sum) {
    return sums - (Splat(input_sum) << (Bits - 1));
  }
};

using NibbleDot = ShortDot<4>;
using ByteDot = ShortDot<8>;

}  // namespace bitsift::cpu::BITSIFT_ISA
