// What the two families of GEMM kernels share.
//
// A few tokens take each block straight from the stream, and decode it in registers. More tokens
// share the decoding: a few blocks at a time go to the L1 cache, and then through a kernel that
// knows no codec. Both ways do the same arithmetic in the same order.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/vector/scale_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline Strip* ResultsOf(const PanelGemm& gemm) { return static_cast<Strip*>(gemm.results); }

IntegerGemm MultiplyIntegers;
void MultiplyFloats(const PanelGemm& gemm, const float* inputs);

struct Block {
  const std::byte* codes;
  const std::byte* lower_codes;
};

// Quad `quad` of the plane that starts at unit `Unit`, moved to bit `To` of each byte.
template <int Unit, int Width, int To>
[[gnu::always_inline]] inline Ints PlaneQuad(const std::byte* codes, int v, int quad) {
  const Ints word =
      Load<Ints>(codes + ((Unit + quad * Width / 8) * kStripVectors + v) * sizeof(Ints));
  const int up = To - quad * Width % 8;
  constexpr uint32_t kMask = (((1U << Width) - 1) << To) * 0x01010101;
  return (up >= 0 ? word << up : word >> -up) & static_cast<int32_t>(kMask);
}

// Four whole codes of up to eight bits in each lane, one to a byte, from its bit `To`.
template <int Bits, int To = 0, int Low = 0>
[[gnu::always_inline]] inline Ints WholeQuad(const std::byte* codes, int v, int quad) {
  constexpr int kWidth = std::bit_floor(unsigned{Bits - Low});
  const Ints plane = PlaneQuad<Low, kWidth, To + Low>(codes, v, quad);
  if constexpr (Low + kWidth < Bits)
    return plane | WholeQuad<Bits, To, Low + kWidth>(codes, v, quad);
  return plane;
}

// Fetches coming weights into the L2 cache while those before them are multiplied, a little at each
// step. Asked for all at once, they would stall the arithmetic.
class Lookahead {
 public:
  // Each `steps` steps cover at least `bytes`.
  Lookahead(const std::byte* start, int bytes, int steps)
      : next_(start), lines_((bytes / kCacheLine + steps - 1) / steps) {}

  // Takes Part / Whole of a step.
  template <int Part = 1, int Whole = 1>
  [[gnu::always_inline]] void Step() {
    const int lines = (lines_ * Part + Whole - 1) / Whole;
    for (int line = 0; line < lines; ++line, next_ += kCacheLine) FetchToL2(next_);
  }

 private:
  const std::byte* next_;
  int lines_;
};

// Steps through a panel whose streams have these many bits of each code.
template <int Bits, int LowerBits = 0>
class PanelReader {
 public:
  explicit PanelReader(const PanelGemm& gemm)
      : stream_(gemm.matrix.panels + gemm.panel * gemm.matrix.panel_bytes),
        lower_stream_(gemm.matrix.lower_panels + gemm.panel * gemm.matrix.lower_panel_bytes) {}

  // For a caller that multiplies the block by this many tokens. Whole bytes measured best when
  // fetched twice as far ahead for several tokens as for one.
  template <int Tokens = 1>
  [[gnu::always_inline]] Block Next() {
    FetchAhead<kBlockBytes>(stream_ + (Tokens > 1 && Bits == 8 ? kAhead : 0));
    return NextUnfetched();
  }

  // For a caller that fetches the first stream with a Lookahead.
  [[gnu::always_inline]] Block NextUnfetched() {
    FetchAhead<kLowerBlockBytes>(lower_stream_);
    const Block block = {stream_, lower_stream_};
    stream_ += kBlockBytes;
    lower_stream_ += kLowerBlockBytes;
    return block;
  }

  // Returns where they start, and fetches nothing.
  const std::byte* Skip(int64_t blocks) {
    stream_ += blocks * kBlockBytes;
    return stream_ - blocks * kBlockBytes;
  }

  // The block that Next gave this many calls ago.
  Block Earlier(int64_t blocks) const {
    return {stream_ - blocks * kBlockBytes, lower_stream_ - blocks * kLowerBlockBytes};
  }

  // Where the next block starts.
  const std::byte* position() const { return stream_; }

  static constexpr int kBlockBytes = kStrip * kBlockColumns / 8 * Bits;

 private:
  static constexpr int kLowerBlockBytes = kStrip * kBlockColumns / 8 * LowerBits;

  template <int Bytes>
  [[gnu::always_inline]] static void FetchAhead(const std::byte* stream) {
#pragma GCC unroll 64
    for (int line = 0; line < Bytes; line += kCacheLine) FetchToL2(stream + kAhead + line);
  }

  // Far enough to cover the latency of memory that is read at its limit. These measured best.
  static constexpr int kAhead = Bits < 8 ? 6144 : 4096;

  const std::byte* stream_;
  const std::byte* lower_stream_;
};

}  // namespace bitsift::cpu::BITSIFT_ISA
