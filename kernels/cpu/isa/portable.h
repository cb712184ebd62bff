// Any processor, through the compiler's vector types. Include simd.h, which says what each
// function does.
#pragma once

#include "kernels/quant/float_formats.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline constexpr int kFloatTileTokens = 4;
inline constexpr int kIntegerTileTokens = 2;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return a * b + c; }

// Sign-extended.
template <typename Code>
Ints LoadCodes(const void* from) {
  using Codes [[gnu::vector_size(sizeof(Code) * kLanes)]] = Code;
  return __builtin_convertvector(Load<Codes>(from), Ints);
}

// Moved into a float, the exponent is 112 too small, for subnormals as well.
inline Floats WidenF16(Ints bits) {
  const Ints magnitude = (bits & 0x7FFF) << 13;
  const Ints special = (magnitude >= 0x7C00 << 13) & 0x7F800000;
  return Floats(Ints(Floats(magnitude) * 0x1p112F) | special | (bits & INT32_MIN));
}

inline Floats LoadF16(const void* from) { return WidenF16(LoadCodes<int16_t>(from)); }

inline void StoreF16(Floats values, void* to) {
  std::array<uint16_t, kLanes> codes;
  for (int i = 0; i < kLanes; ++i) codes[i] = FloatToF16(values[i]);
  Store(codes, to);
}

inline Floats LoadBf16(const void* from) { return Floats(LoadCodes<int16_t>(from) << 16); }

inline Floats LoadE4m3AsF16(const void* from) {
  return WidenF16(LoadCodes<int8_t>(from) << 7 & kE4m3InF16);
}

inline Floats LoadE5m2(const void* from) { return WidenF16(LoadCodes<int8_t>(from) << 8); }

inline Floats LoadInt8(const void* from) {
  return __builtin_convertvector(LoadCodes<int8_t>(from), Floats);
}

inline Ints LookUpBytes(const uint8_t* table, Ints indexes) {
  auto bytes = Load<std::array<uint8_t, sizeof(Ints)>>(&indexes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return Load<Ints>(&bytes);
}

inline Floats LookUpFloats(const float* table, Ints indexes) {
  indexes &= 15;
  return Floats{table[indexes[0]], table[indexes[1]], table[indexes[2]], table[indexes[3]]};
}

inline void StoreBytes(const Ints* values, int8_t* to) {
  for (int i = 0; i < kBlockColumns; ++i) to[i] = values[i / kLanes][i % kLanes];
}

// Multiplies in 16 bits, which every vector unit can: a product is at most 255 * 127.
template <bool PairsFit>
struct ShortDot : PlainDot {
  static Ints AddPairs(Shorts values) { return (Ints(values) << 16 >> 16) + (Ints(values) >> 16); }

  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    const Ints inputs = InputQuad(input, quad);
    const Shorts even = (Shorts(codes) & 0xFF) * (Shorts(inputs) << 8 >> 8);
    const Shorts odd = (Shorts(codes) >> 8 & 0xFF) * (Shorts(inputs) >> 8);
    return sums + (PairsFit ? AddPairs(even + odd) : AddPairs(even) + AddPairs(odd));
  }
  static Ints Widen(Ints sums) { return sums; }
};

template <int Bits>
using Dot = ShortDot<Bits <= 7>;

}  // namespace bitsift::cpu::BITSIFT_ISA
