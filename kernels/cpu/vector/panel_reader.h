// What the two families of product kernels share.
//
// One token takes each block straight from the stream, and decodes it in registers. More tokens
// share the decoding: a few blocks at a time go to the L1 cache, and then through a kernel that
// knows no codec. Both ways do the same arithmetic in the same order.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/cpu/vector/simd.h"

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
  const std::byte* scales[2];  // for each half of its columns

  Floats Scales(int half, int v) const { return LoadF16(scales[half] + ptrdiff_t{2} * kLanes * v); }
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
template <int Bits, int LowerBits = 0, bool Scaled = true>
class PanelReader {
 public:
  explicit PanelReader(const PanelProduct& product)
      : stream_(product.matrix.panels + product.panel * product.matrix.panel_bytes),
        lower_stream_(product.matrix.lower_panels +
                      product.panel * product.matrix.lower_panel_bytes),
        second_scales_(product.matrix.half_groups ? kScaleBytes : 0),
        group_blocks_(product.matrix.group_blocks) {}

  [[gnu::always_inline]] Block Next() {
    if (Scaled && left_in_group_-- == 0) {
      scales_ = stream_;
      stream_ += kScaleBytes + second_scales_;
      left_in_group_ = group_blocks_ - 1;
    }
    const Block block = {stream_, lower_stream_, {scales_, scales_ + second_scales_}};
    Advance<Bits, kScaleBytes>(stream_);
    Advance<LowerBits, 0>(lower_stream_);
    return block;
  }

 private:
  static constexpr int kScaleBytes = 2 * kStrip;

  template <int StreamBits, int ExtraBytes>
  [[gnu::always_inline]] static void Advance(const std::byte*& stream) {
    constexpr int kCacheLine = 64;
    constexpr int kBytes = kStrip * kBlockColumns / 8 * StreamBits;
    // Far enough to cover the latency of memory. The hardware's prefetcher stops at each page.
    constexpr int kAhead = std::max(2048, kBytes);
#pragma GCC unroll 65
    for (int line = 0; line < kBytes + ExtraBytes; line += kCacheLine)
      __builtin_prefetch(stream + kAhead + line);
    stream += kBytes;
  }

  const std::byte* stream_;
  const std::byte* lower_stream_;
  const std::byte* scales_ = nullptr;
  int64_t second_scales_;
  int64_t group_blocks_;
  int64_t left_in_group_ = 0;
};

}  // namespace bitsift::cpu::BITSIFT_ISA
