// Weights times float inputs. A codec gives a strip of values at a time, divided by kUnit. With
// scales, each half of a block is summed on its own and then scaled: that saves a multiplication
// for each weight, and one half need not wait for the other.

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

template <int Bits, Floats (*LoadVector)(const void*), int Unit = 1>
struct WholeBytes {
  static constexpr bool kScaled = Bits == 8;
  static constexpr float kUnit = Unit;
  using Reader = PanelReader<Bits>;
  static Strip Values(const std::byte* codes, int column) {
    codes += column * kStrip * Bits / 8;
    return {LoadVector(codes), LoadVector(codes + kLanes * Bits / 8)};
  }
};

template <const std::array<float, 16>& Entries>
struct FloatTable {
  static constexpr bool kScaled = true;
  static constexpr float kUnit = 1;
  using Reader = PanelReader<4>;
  static Strip Values(const std::byte* codes, int column) {
    const auto* words = codes + column / 8 * sizeof(Strip);
    const int bit = column % 4 * 8 + column / 4 % 2 * 4;
    return {LookUpFloats(Entries.data(), Load<Ints>(words) >> bit),
            LookUpFloats(Entries.data(), Load<Ints>(words + sizeof(Ints)) >> bit)};
  }
};

// The low or the high 16 bits of each row's word.
template <int... Row>
Shorts HalfWords(const std::byte* words, bool high, std::integer_sequence<int, Row...> /*rows*/) {
  const auto first = Load<Shorts>(words);
  const auto second = Load<Shorts>(words + sizeof(Shorts));
  return high ? __builtin_shufflevector(first, second, (2 * Row + 1)...)
              : __builtin_shufflevector(first, second, (2 * Row)...);
}

// A column of the plane that starts at unit `Unit`, moved to bit `To`, among other bits.
template <int Unit, int Width, int To>
[[gnu::always_inline]] inline Shorts PlaneColumn(const std::byte* codes, int column) {
  const int quad = column / 4;
  const Shorts bits = HalfWords(codes + (Unit + quad * Width / 8) * sizeof(Strip), column % 4 >= 2,
                                std::make_integer_sequence<int, kStrip>());
  const int up = To - column % 2 * 8 - quad * Width % 8;
  return up >= 0 ? bits << up : bits >> -up;
}

// A float of two planes becomes an f16 with the same fields, which the processor widens at full
// speed, subnormals included. In 16 bits, one vector holds a whole strip.
template <int ExponentBits, int MantissaBits>
struct FiniteFloat {
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static constexpr bool kScaled = true;
  static constexpr float kUnit = 1 << (16 - (1 << (ExponentBits - 1)));
  using Reader = PanelReader<kBits>;
  static Strip Values(const std::byte* codes, int column) {
    constexpr int kLow = std::bit_floor(unsigned{kBits});
    constexpr int kHigh = kBits - kLow;
    constexpr int kFirstBit = 10 - MantissaBits;
    constexpr int16_t kLowMask = ((1 << kLow) - 1) << kFirstBit;
    constexpr int16_t kHighMask = INT16_MIN | ((1 << (kHigh - 1)) - 1) << (kFirstBit + kLow);
    // The shift to the right leaves a copy of the sign where it was.
    const Shorts high = PlaneColumn<kLow, kHigh, 16 - kHigh>(codes, column) >> (5 - ExponentBits);
    const Shorts halves =
        (PlaneColumn<0, kLow, kFirstBit>(codes, column) & kLowMask) | (high & kHighMask);
    return {LoadF16(&halves), LoadF16(reinterpret_cast<const int16_t*>(&halves) + kLanes)};
  }
};

constexpr int kHalf = kBlockColumns / 2;
constexpr int64_t kHeldBlocks = 3;
constexpr int64_t kHeldColumns = kHeldBlocks * kBlockColumns;

Strip MulAddStrip(const Strip& values, float input, const Strip& sums) {
  return {MulAdd(values[0], Splat(input), sums[0]), MulAdd(values[1], Splat(input), sums[1])};
}

Strip AddScaled(const Strip& sums, const Floats* scales, const Strip& totals) {
  return {MulAdd(sums[0], scales[0], totals[0]), MulAdd(sums[1], scales[1], totals[1])};
}

// One token's totals after one more block.
template <typename Codec>
[[gnu::always_inline]] inline Strip AddBlock(const std::byte* codes, const BlockParams& params,
                                             bool half_groups, const float* inputs, Strip totals) {
  if constexpr (Codec::kScaled) {
    Strip first{};
    Strip second{};
#pragma GCC unroll kDecodeUnroll
    for (int column = 0; column < kHalf; ++column) {
      first = MulAddStrip(Codec::Values(codes, column), inputs[column], first);
      second = MulAddStrip(Codec::Values(codes, kHalf + column), inputs[kHalf + column], second);
    }
    return AddScaled(second, params.scales[half_groups ? 1 : 0],
                     AddScaled(first, params.scales[0], totals));
  }
#pragma GCC unroll kDecodeUnroll
  for (int column = 0; column < kBlockColumns; ++column)
    totals = MulAddStrip(Codec::Values(codes, column), inputs[column], totals);
  return totals;
}

struct Decoded {
  Strip values[kHeldColumns];
  BlockParams params[kHeldBlocks];
  int64_t columns;
  bool half_groups;
};

// The next token's inputs are `stride` further.
template <int Tokens, bool Scaled>
[[gnu::noinline, gnu::flatten]] void AddDecoded(const Decoded& decoded, const float* inputs,
                                                int64_t stride, Strip* results) {
  const int64_t run = Scaled ? kHalf : decoded.columns;
  for (int64_t first = 0; first < decoded.columns; first += run) {
    Strip sums[Tokens];
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) sums[t] = Scaled ? Strip{} : results[t];
#pragma GCC unroll 2
    for (int64_t column = first; column < first + run; ++column) {
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t)
        sums[t] = MulAddStrip(decoded.values[column], inputs[t * stride + column], sums[t]);
    }
    const Floats* scales =
        decoded.params[first / kBlockColumns].scales[decoded.half_groups ? first / kHalf % 2 : 0];
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t)
      results[t] = Scaled ? AddScaled(sums[t], scales, results[t]) : sums[t];
  }
}

template <typename Codec>
[[gnu::flatten]] void MultiplyAs(const PanelGemm& gemm, const float* inputs) {
  const int64_t columns = gemm.matrix.blocks * kBlockColumns;
  typename Codec::Reader reader(gemm);
  ScaleReader scale_reader(gemm.matrix, gemm.panel, {.step = Codec::kUnit});
  Strip* results = ResultsOf(gemm);
  for (int t = 0; t < gemm.tokens; ++t) results[t] = {};

  Decoded decoded;
  decoded.half_groups = gemm.matrix.scale_layout.half_groups();
  for (int64_t first = 0; first < columns; first += kHeldColumns) {
    const int64_t blocks = std::min(kHeldColumns, columns - first) / kBlockColumns;
    if constexpr (Codec::kScaled) scale_reader.Read(blocks, decoded.params);
    if (gemm.tokens == 1) {
      Strip totals = results[0];
      for (int64_t i = 0; i < blocks; ++i) {
        totals = AddBlock<Codec>(reader.Next().codes, decoded.params[i], decoded.half_groups,
                                 inputs + first + i * kBlockColumns, totals);
      }
      results[0] = totals;
      continue;
    }
    constexpr int kHeldBytes = kHeldBlocks * Codec::Reader::kBlockBytes;
    Lookahead lookahead(reader.position() + blocks * Codec::Reader::kBlockBytes, kHeldBytes,
                        (gemm.tokens + kFloatTileTokens - 1) / kFloatTileTokens);
    decoded.columns = blocks * kBlockColumns;
    for (int64_t i = 0; i < decoded.columns; i += kBlockColumns) {
      const std::byte* codes = reader.NextUnfetched().codes;
#pragma GCC unroll kDecodeUnroll
      for (int column = 0; column < kBlockColumns; ++column)
        decoded.values[i + column] = Codec::Values(codes, column);
    }
    for (int done = 0; done < gemm.tokens; done += kFloatTileTokens) {
      lookahead.Step();
      WithConstant<kFloatTileTokens>(gemm.tokens - done, [&]<int Tokens> {
        AddDecoded<Tokens, Codec::kScaled>(decoded, inputs + done * columns + first, columns,
                                           results + done);
      });
    }
  }
}

auto ChooseKernel(Codec codec) {
  switch (codec) {
    case Codec::kNf4: return &MultiplyAs<FloatTable<kNf4Values>>;
    case Codec::kBnbFp4: return &MultiplyAs<FloatTable<kBnbFp4Values>>;
    case Codec::kFp6: return &MultiplyAs<FiniteFloat<3, 2>>;
    case Codec::kFp12: return &MultiplyAs<FiniteFloat<4, 7>>;
    case Codec::kFp8: return &MultiplyAs<WholeBytes<8, LoadE4m3AsF16, kE4m3OverF16>>;
    case Codec::kFp8E5m2: return &MultiplyAs<WholeBytes<8, LoadE5m2>>;
    case Codec::kF16: return &MultiplyAs<WholeBytes<16, LoadF16>>;
    case Codec::kBf16: return &MultiplyAs<WholeBytes<16, LoadBf16>>;
    default: return &MultiplyAs<WholeBytes<32, Load<Floats>>>;
  }
}

}  // namespace

void MultiplyFloats(const PanelGemm& gemm, const float* inputs) {
  ChooseKernel(gemm.matrix.codec)(gemm, inputs);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
