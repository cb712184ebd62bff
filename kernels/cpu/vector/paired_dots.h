// Dot for x86 processors without VNNI, which multiply bytes only in pairs, into 16 bits. The
// includer defines these first:
//
//   MultiplyBytePairs         unsigned times signed bytes, with neighbours added and saturated
//   MultiplySignedBytePairs   the same for two signed vectors, the second with no byte of -128
//   AddPairs                  neighbouring shorts, added into 32 bits
#pragma once

#include <type_traits>

namespace bitsift::cpu::BITSIFT_ISA {

// Half a block's sums stay in 16 bits: 8 products of at most 31 * 127 each.
struct FiveBitDot : PlainDot {
  static constexpr int kMostAdds = 4;
  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    return Ints(Shorts(sums) + MultiplyBytePairs(codes, InputQuad(input, quad)));
  }
  static Ints Widen(Ints sums) { return AddPairs(Shorts(sums)); }
};

// A whole block's sums stay in 16 bits. A lane's upper short starts with the bias of all 32 inputs,
// which spares multiplying by the offsets, and ends within 32 * 8 * 127 of zero.
template <int Bits>
struct NibbleDot : FiveBitDot {
  static constexpr int kMostAdds = PlainDot::kMostAdds;
  static constexpr int kRemovedBias = 1 << (Bits - 1);
  static Ints Start(Ints minus_bias_sums) {
    // Without this, GCC multiplies a scalar, and takes two more instructions to broadcast it.
    KeepInRegister(minus_bias_sums);
    return minus_bias_sums * ((kRemovedBias << 16) / InputBlock::kBias);
  }
};

struct SevenBitDot : PlainDot {
  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    return sums + AddPairs(MultiplyBytePairs(codes, InputQuad(input, quad)));
  }
  static Ints Widen(Ints sums) { return sums; }
};

// Two products of 255 * 127 would saturate, so the bias comes off first.
struct ByteDot : SevenBitDot {
  static constexpr bool kSignedCodes = true;
  static constexpr int kRemovedBias = 128;
  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    return sums + AddPairs(MultiplySignedBytePairs(codes, InputQuad(input, quad)));
  }
};

template <int Bits>
using Dot =
    std::conditional_t<Bits <= 5, std::conditional_t<Bits <= 4, NibbleDot<Bits>, FiveBitDot>,
                       std::conditional_t<Bits <= 7, SevenBitDot, ByteDot>>;

}  // namespace bitsift::cpu::BITSIFT_ISA
