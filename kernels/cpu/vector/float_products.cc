// Weights times float inputs. A codec gives a strip of values at a time, divided by kUnit.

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

// Calls use(column, weights) for each column of a block, in order.
template <typename Codec>
[[gnu::always_inline]] inline void DecodeBlock(const Block& block, const BlockTerms& terms,
                                               bool half_groups, const auto& use) {
  constexpr int kHalf = kBlockColumns / 2;
#pragma GCC unroll kDecodeUnroll
  for (int half = 0; half < 2; ++half) {
    Strip scales{};
    if constexpr (Codec::kScaled)
      scales = {terms.scales[half_groups ? half : 0][0], terms.scales[half_groups ? half : 0][1]};
#pragma GCC unroll kDecodeUnroll
    for (int column = half * kHalf; column < (half + 1) * kHalf; ++column) {
      Strip weights = Codec::Values(block.codes, column);
      if constexpr (Codec::kScaled) weights = {weights[0] * scales[0], weights[1] * scales[1]};
      use(column, weights);
    }
  }
}

// The next token's inputs are `stride` further.
template <int Tokens>
[[gnu::noinline]] void AddDecoded(const Strip* weights, int64_t columns, const float* inputs,
                                  int64_t stride, Strip* results) {
  Floats totals[Tokens][kStripVectors];
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    totals[t][0] = results[t][0];
    totals[t][1] = results[t][1];
  }
#pragma GCC unroll 2
  for (int64_t column = 0; column < columns; ++column) {
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Floats input = Splat(inputs[t * stride + column]);
      totals[t][0] = MulAdd(weights[column][0], input, totals[t][0]);
      totals[t][1] = MulAdd(weights[column][1], input, totals[t][1]);
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) results[t] = {totals[t][0], totals[t][1]};
}

template <typename Codec>
[[gnu::flatten]] void MultiplyAs(const PanelProduct& product, const float* inputs) {
  const int64_t columns = product.matrix.blocks * kBlockColumns;
  const bool half_groups = product.matrix.terms.half_groups();
  typename Codec::Reader reader(product);
  TermReader term_reader(product.matrix, product.panel, {.step = Codec::kUnit});
  for (int t = 0; t < product.tokens; ++t) product.results[t] = {};

  constexpr int64_t kHeldBlocks = 3;
  constexpr int64_t kHeldColumns = kHeldBlocks * kBlockColumns;
  BlockTerms terms[kHeldBlocks];
  Strip decoded[kHeldColumns];
  for (int64_t first = 0; first < columns; first += kHeldColumns) {
    const int64_t count = std::min(kHeldColumns, columns - first);
    if constexpr (Codec::kScaled) term_reader.Read(count / kBlockColumns, terms);
    const auto decode = [&](const auto& use) {
      for (int64_t i = 0; i < count; i += kBlockColumns) {
        DecodeBlock<Codec>(reader.Next(), terms[i / kBlockColumns], half_groups,
                           [&](int column, const Strip& weights) { use(i + column, weights); });
      }
    };
    if (product.tokens == 1) {
      Strip totals = product.results[0];
      decode([&](int64_t column, const Strip& weights) {
        const Floats input = Splat(inputs[first + column]);
        totals = {MulAdd(weights[0], input, totals[0]), MulAdd(weights[1], input, totals[1])};
      });
      product.results[0] = totals;
      continue;
    }
    decode([&](int64_t column, const Strip& weights) { decoded[column] = weights; });
    for (int done = 0; done < product.tokens; done += kFloatTileTokens) {
      WithConstant<kFloatTileTokens>(product.tokens - done, [&]<int Tokens> {
        AddDecoded<Tokens>(decoded, count, inputs + done * columns + first, columns,
                           product.results + done);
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

void MultiplyFloats(const PanelProduct& product, const float* inputs) {
  ChooseKernel(product.matrix.codec)(product, inputs);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
