// What the two families of product kernels share.
//
// One token takes each block straight from the stream, and decodes it in registers. More tokens
// share the decoding: a few blocks at a time go to the L1 cache, and then through a kernel that
// knows no codec. Both ways do the same arithmetic in the same order.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/vector/term_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {

// A panel, counted through all slices, times a run of tokens.
struct PanelProduct {
  const PanelMatrix& matrix;
  int64_t panel;
  int tokens;
  Strip* results;  // [tokens], before the row factors
};

void MultiplyIntegers(const PanelProduct& product, Precision precision, const InputBlock* inputs);
void MultiplyFloats(const PanelProduct& product, const float* inputs);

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

// Four whole codes of up to eight bits in each lane, one to a byte.
template <int Bits, int Low = 0>
[[gnu::always_inline]] inline Ints WholeQuad(const std::byte* codes, int v, int quad) {
  constexpr int kWidth = std::bit_floor(unsigned{Bits - Low});
  const Ints plane = PlaneQuad<Low, kWidth, Low>(codes, v, quad);
  if constexpr (Low + kWidth < Bits) return plane | WholeQuad<Bits, Low + kWidth>(codes, v, quad);
  return plane;
}

// Steps through a panel whose streams have these many bits of each code.
template <int Bits, int LowerBits = 0>
class PanelReader {
 public:
  explicit PanelReader(const PanelProduct& product)
      : stream_(product.matrix.panels + product.panel * product.matrix.panel_bytes),
        lower_stream_(product.matrix.lower_panels +
                      product.panel * product.matrix.lower_panel_bytes) {}

  [[gnu::always_inline]] Block Next() {
    const Block block = {stream_, lower_stream_};
    Advance<Bits>(stream_);
    Advance<LowerBits>(lower_stream_);
    return block;
  }

 private:
  template <int StreamBits>
  [[gnu::always_inline]] static void Advance(const std::byte*& stream) {
    constexpr int kCacheLine = 64;
    constexpr int kBytes = kStrip * kBlockColumns / 8 * StreamBits;
    // Far enough to cover the latency of memory. The hardware's prefetcher stops at each page.
    constexpr int kAhead = std::max(2048, kBytes);
#pragma GCC unroll 64
    for (int line = 0; line < kBytes; line += kCacheLine)
      __builtin_prefetch(stream + kAhead + line);
    stream += kBytes;
  }

  const std::byte* stream_;
  const std::byte* lower_stream_;
};

}  // namespace bitsift::cpu::BITSIFT_ISA
