// Weights times float inputs. A codec gives each lane one value at a time, divided by kUnit.

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

template <int Bits, Floats (*LoadVector)(const void*), int Unit = 1>
struct WholeBytes {
  static constexpr bool kScaled = Bits == 8;
  static constexpr float kUnit = Unit;
  using Reader = PanelReader<Bits>;
  static Floats Value(const std::byte* codes, int v, int column) {
    return LoadVector(codes + (column * kStripVectors + v) * kLanes * Bits / 8);
  }
};

template <int Bits>
struct Planes {
  static constexpr bool kScaled = true;
  static constexpr float kUnit = 1;
  using Reader = PanelReader<Bits>;

  // The code is in the low bits, and anything may be above it.
  static Ints Code(const std::byte* codes, int v, int column) {
    const Ints low = WholeQuad<std::min(Bits, 8)>(codes, v, column / 4) >> 8 * (column % 4);
    if constexpr (Bits <= 8)
      return low;
    else
      return (low & 0xFF) | PlaneQuad<8, Bits - 8, 0>(codes, v, column / 4) >> 8 * (column % 4)
                                                                                   << 8;
  }
};

template <const std::array<float, 16>& Values>
struct Table : Planes<4> {
  static Floats Value(const std::byte* codes, int v, int column) {
    return LookUpFloats(Values.data(), Code(codes, v, column) & 15);
  }
};

template <int ExponentBits, int MantissaBits>
struct FiniteFloat : Planes<1 + ExponentBits + MantissaBits> {
  static constexpr int kSignBit = ExponentBits + MantissaBits;
  static constexpr int kBias = (1 << (ExponentBits - 1)) - 1;

  // Read as if it were normal, a subnormal x comes out as (x + smallest normal) / 2. Processors are
  // slow to multiply subnormal floats, so this undoes that without making one.
  static Floats Value(const std::byte* codes, int v, int column) {
    const Ints code = FiniteFloat::Code(codes, v, column);
    const auto normal =
        Floats(((code & ((1 << kSignBit) - 1)) << (23 - MantissaBits)) + ((127 - kBias) << 23));
    const Floats subnormal = MulAdd(normal, Splat(2.0F), Splat(-2.0F / (1 << kBias)));
    return Floats(Ints(subnormal < normal ? subnormal : normal) |
                  (code << (31 - kSignBit) & INT32_MIN));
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
      Strip weights = {Codec::Value(block.codes, 0, column), Codec::Value(block.codes, 1, column)};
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
    case Codec::kNf4: return &MultiplyAs<Table<kNf4Values>>;
    case Codec::kBnbFp4: return &MultiplyAs<Table<kBnbFp4Values>>;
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
