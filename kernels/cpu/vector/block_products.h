// The integer products of a block of weights with the inputs of a few tokens. Integer sums are
// exact, so every form of a block gives the same ones.
#pragma once

#include "kernels/cpu/vector/simd.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline constexpr int kQuads = kBlockColumns / 4;

// A block that was decoded for several tiles of tokens.
struct QuadBlock {
  Ints Quad(int v, int quad) const { return quads[quad][v]; }

  [[gnu::always_inline]] void Decode(const auto& packed) {
#pragma GCC unroll kDecodeUnroll
    for (int i = 0; i < kQuads * kStripVectors; ++i)
      quads[i / 2][i % 2] = packed.Quad(i % 2, i / 2);
  }

  Ints quads[kQuads][kStripVectors];
};

// Takes `sums` from Dot::Start to the int32 sums over `Quads` quads, for a block that gives a quad
// at a time. The next token's inputs are kRunBlocks further.
template <typename Dot, int Quads, int Tokens>
[[gnu::always_inline]] inline void SumProducts(const auto& block, int first_quad,
                                               const InputBlock* inputs,
                                               Ints (&sums)[Tokens][kStripVectors]) {
  // What `sums` had to give up, to make room.
  constexpr bool kCarries = Dot::kMostAdds < Quads;
  Ints carried[Tokens][kStripVectors] = {};
  static_assert(2 * Dot::kMostAdds >= Quads);
#pragma GCC unroll kDecodeUnroll
  for (int i = 0; i < Quads; ++i) {
    const int quad = first_quad + i;
    const Ints weights[kStripVectors] = {block.Quad(0, quad), block.Quad(1, quad)};
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 2
      for (int v = 0; v < kStripVectors; ++v) {
        if (kCarries && i == Dot::kMostAdds) {
          carried[t][v] = Dot::Widen(sums[t][v]);
          sums[t][v] = Ints{};
        }
        sums[t][v] = Dot::Add(sums[t][v], weights[v], inputs[t * kRunBlocks], quad);
        KeepInRegister(sums[t][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      sums[t][v] = Dot::Widen(sums[t][v]);
      if constexpr (kCarries) sums[t][v] += carried[t][v];
    }
  }
}

#ifdef __ARM_FEATURE_MATMUL_INT8

// A decoded block for i8mm's matrix instruction, which multiplies two rows by two tokens over eight
// columns: twice the work of a dot product. A vector holds an octet of each of two rows.
struct OctetBlock {
  [[gnu::always_inline]] void Decode(const auto& packed) {
#pragma GCC unroll 8
    for (int i = 0; i < kQuads; ++i) {
      const int v = i % 2;
      const Ints first = packed.Quad(v, i - v);
      const Ints second = packed.Quad(v, i - v + 1);
      octets[i / 2][v][0] = uint8x16_t(vzip1q_s32(first, second));
      octets[i / 2][v][1] = uint8x16_t(vzip2q_s32(first, second));
    }
  }

  uint8x16_t octets[kQuads / 2][kStripVectors][2];
};

// A last token without a partner is paired with itself.
template <typename Dot, int Quads, int Tokens>
[[gnu::always_inline]] inline void SumProducts(const OctetBlock& block, int first_quad,
                                               const InputBlock* inputs,
                                               Ints (&sums)[Tokens][kStripVectors]) {
#pragma GCC unroll 4
  for (int t = 0; t < Tokens; t += 2) {
    const int partner = t + 1 < Tokens ? t + 1 : t;
    Ints squares[kStripVectors][2] = {};  // each is [2 rows][2 tokens]
#pragma GCC unroll 4
    for (int i = 0; i < Quads / 2; ++i) {
      const int octet = first_quad / 2 + i;
      const int8x16_t pair = vcombine_s8(vld1_s8(&inputs[t * kRunBlocks].values[8 * octet]),
                                         vld1_s8(&inputs[partner * kRunBlocks].values[8 * octet]));
#pragma GCC unroll 4
      for (int j = 0; j < 2 * kStripVectors; ++j) {
        Ints& square = squares[j / 2][j % 2];
        square = vusmmlaq_s32(square, block.octets[octet][j / 2][j % 2], pair);
      }
    }
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      sums[t][v] += vuzp1q_s32(squares[v][0], squares[v][1]);
      if (partner != t) sums[partner][v] += vuzp2q_s32(squares[v][0], squares[v][1]);
    }
  }
}

using DecodedBlock = OctetBlock;

#else

using DecodedBlock = QuadBlock;

#endif

}  // namespace bitsift::cpu::BITSIFT_ISA
