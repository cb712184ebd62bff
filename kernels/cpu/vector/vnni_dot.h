// Dot for x86 processors with VNNI. The includer defines this first:
//
//   AddByteQuads   in each lane, four unsigned times four signed bytes, onto the sums
#pragma once

namespace bitsift::cpu::BITSIFT_ISA {

// At the top of its byte, the middle code of every width is the bias, so that comes off for free.
struct VnniDot : PlainDot {
  static constexpr bool kCodesAtTop = true;
  static constexpr int kRemovedBias = InputBlock::kBias;
  static Ints Start(Ints minus_bias_sums) { return minus_bias_sums; }
  static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    return AddByteQuads(sums, codes, InputQuad(input, quad));
  }
  static Ints Widen(Ints sums) { return sums; }
};

template <int Bits>
using Dot = VnniDot;

}  // namespace bitsift::cpu::BITSIFT_ISA
