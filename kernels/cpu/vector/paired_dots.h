// Dot for x86 processors without VNNI, which multiply bytes only in pairs, into 16 bits. The
// includer defines these first:
//
//   MultiplyBytePairs         unsigned times signed bytes, with neighbours added and saturated
//   MultiplySignedBytePairs   the same for two signed vectors, the second with no byte of -128
//   AddPairs                  neighbouring shorts, added into 32 bits
#pragma once

#include <type_traits>

namespace bitsift::cpu::BITSIFT_ISA {

// A block's sums stay in 16 bits: 16 products of at most 15 * 127 each.
struct NibbleDot : PlainDot {
  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    return Ints(Shorts(sums) + MultiplyBytePairs(codes, InputQuad(input, quad)));
  }
  static Ints Widen(Ints sums) { return AddPairs(Shorts(sums)); }
};

// Half a block's do: 8 products of at most 31 * 127 each.
struct FiveBitDot : NibbleDot {
  static constexpr int kMostAdds = 4;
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
using Dot = std::conditional_t<Bits <= 5, std::conditional_t<Bits <= 4, NibbleDot, FiveBitDot>,
                               std::conditional_t<Bits <= 7, SevenBitDot, ByteDot>>;

}  // namespace bitsift::cpu::BITSIFT_ISA
