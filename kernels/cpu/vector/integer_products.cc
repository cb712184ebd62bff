// Small integers times int8 inputs. A codec gives each lane four codes at a time, one to a byte, of
// kBits at most. Their values are kStep * (code - kZero).

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

constexpr int kQuads = kBlockColumns / 4;

template <int Bits>
struct Integer {
  using Reader = PanelReader<Bits>;
  static constexpr int kBits = Bits;
  static constexpr float kZero = 1 << (Bits - 1);
  static constexpr float kStep = 1;
  static Ints Quad(const Block& block, int v, int quad) {
    return WholeQuad<Bits>(block.codes, v, quad);
  }
};

struct UpperPlane : Integer<4> {
  static constexpr float kZero = kCoarseZero;
  static constexpr float kStep = kCoarseStep;
};

struct BothPlanes : Integer<8> {
  using Reader = PanelReader<4, 4>;
  static constexpr float kZero = kInt4Plus4Zero;
  static Ints Quad(const Block& block, int v, int quad) {
    return PlaneQuad<0, 4, 4>(block.codes, v, quad) |
           PlaneQuad<0, 4, 0>(block.lower_codes, v, quad);
  }
};

struct Fp4 {
  using Reader = PanelReader<4>;
  static constexpr int kBits = 5;
  static constexpr float kZero = 12;
  static constexpr float kStep = 0.5F;
  static Ints Quad(const Block& block, int v, int quad) {
    static constexpr uint8_t kCodes[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return LookUpBytes(kCodes, WholeQuad<4>(block.codes, v, quad));
  }
};

struct Iq4 : Integer<8> {
  using Reader = PanelReader<4>;
  static constexpr std::array kCodes = [] {
    std::array<uint8_t, kIq4Values.size()> codes{};
    for (size_t i = 0; i < codes.size(); ++i)
      codes[i] = static_cast<uint8_t>(kIq4Values[i] + kZero);
    return codes;
  }();
  static Ints Quad(const Block& block, int v, int quad) {
    return LookUpBytes(kCodes.data(), WholeQuad<4>(block.codes, v, quad));
  }
};

// A block as it comes from the stream.
template <typename Codec>
struct PackedBlock {
  Ints Quad(int v, int quad) const { return Codec::Quad(block, v, quad); }

  Block block;
};

struct DecodedBlock {
  Ints Quad(int v, int quad) const { return quads[quad][v]; }

  Ints quads[kQuads][kStripVectors];
};

// Some neighbouring blocks of a product. The next token's inputs are `stride` further.
struct Run {
  int64_t blocks;
  const BlockTerms* terms;
  const InputBlock* inputs;
  int64_t stride;
};

// Adds the products of one of a block's `Parts`, each of which has its own terms.
template <typename Dot, int Tokens, int Parts>
[[gnu::always_inline]] inline void AddPart(const auto& block, int part, const BlockTerms& terms,
                                           const InputBlock* inputs, int64_t stride,
                                           Floats (&totals)[Tokens][kStripVectors]) {
  Ints sums[Tokens][kStripVectors] = {};
#pragma GCC unroll kDecodeUnroll
  for (int i = 0; i < kQuads / Parts; ++i) {
    const int quad = part * kQuads / Parts + i;
    const Ints weights[kStripVectors] = {block.Quad(0, quad), block.Quad(1, quad)};
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = Splat(Load<int32_t>(&inputs[t * stride].values[size_t{4} * quad]));
#pragma GCC unroll 2
      for (int v = 0; v < kStripVectors; ++v) {
        sums[t][v] = Dot::Add(sums[t][v], weights[v], four);
        KeepInRegister(sums[t][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const InputBlock& input = inputs[t * stride];
    const float input_sum = Parts == 1  ? input.sum
                            : part == 0 ? input.half_sum
                                        : input.sum - input.half_sum;
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats products = __builtin_convertvector(Dot::Widen(sums[t][v]), Floats);
      const Floats sum =
          MulAdd(products, terms.scales[part][v], terms.offsets[part][v] * input_sum);
      totals[t][v] = MulAdd(sum, Splat(input.scale), totals[t][v]);
    }
  }
}

// Adds the run's blocks, which `next` gives, onto the results.
template <typename Dot, int Tokens, int Parts>
[[gnu::always_inline]] inline void AddBlocks(const auto& next, Run run, Strip* results) {
  Floats totals[Tokens][kStripVectors];
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    totals[t][0] = results[t][0];
    totals[t][1] = results[t][1];
  }
  for (int64_t i = 0; i < run.blocks; ++i) {
    const auto& block = next();
#pragma GCC unroll 2
    for (int part = 0; part < Parts; ++part)
      AddPart<Dot, Tokens, Parts>(block, part, run.terms[i], run.inputs + i, run.stride, totals);
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) results[t] = {totals[t][0], totals[t][1]};
}

template <typename Dot, int Tokens, int Parts>
[[gnu::noinline]] void AddDecoded(const DecodedBlock* blocks, const Run& run, Strip* results) {
  const auto next = [&blocks]() -> const DecodedBlock& { return *blocks++; };
  AddBlocks<Dot, Tokens, Parts>(next, run, results);
}

template <typename Codec, int Parts>
[[gnu::flatten]] void MultiplyAs(const PanelProduct& product, const InputBlock* inputs) {
  using CodecDot = Dot<Codec::kBits>;
  constexpr int64_t kHeldBlocks = 6;
  const int64_t blocks = product.matrix.blocks;
  typename Codec::Reader reader(product);
  TermReader term_reader(product.matrix, product.panel,
                         {Codec::kStep, Codec::kZero, CodecDot::kRemovedBias});
  const auto next = [&reader] { return PackedBlock<Codec>{reader.Next()}; };
  for (int t = 0; t < product.tokens; ++t) product.results[t] = {};

  BlockTerms terms[kHeldBlocks];
  DecodedBlock decoded[kHeldBlocks];
  for (int64_t first = 0; first < blocks; first += kHeldBlocks) {
    Run run{std::min(kHeldBlocks, blocks - first), terms, inputs + first, blocks};
    term_reader.Read(run.blocks, terms);
    if (product.tokens == 1) {
      AddBlocks<CodecDot, 1, Parts>(next, run, product.results);
      continue;
    }
    for (int64_t i = 0; i < run.blocks; ++i) {
      const PackedBlock<Codec> block = next();
#pragma GCC unroll kDecodeUnroll
      for (int j = 0; j < kQuads * kStripVectors; ++j)
        decoded[i].quads[j / 2][j % 2] = block.Quad(j % 2, j / 2);
    }
    for (int done = 0; done < product.tokens; done += kIntegerTileTokens) {
      run.inputs = inputs + done * blocks + first;
      WithConstant<kIntegerTileTokens>(product.tokens - done, [&]<int Tokens> {
        AddDecoded<CodecDot, Tokens, Parts>(decoded, run, product.results + done);
      });
    }
  }
}

template <typename Codec>
auto KernelOf(const PanelMatrix& matrix) {
  return matrix.terms.half_groups() ? &MultiplyAs<Codec, 2> : &MultiplyAs<Codec, 1>;
}

auto ChooseKernel(const PanelMatrix& matrix, Precision precision) {
  switch (matrix.codec) {
    case Codec::kInt2: return KernelOf<Integer<2>>(matrix);
    case Codec::kInt3: return KernelOf<Integer<3>>(matrix);
    case Codec::kInt4: return KernelOf<Integer<4>>(matrix);
    case Codec::kInt5: return KernelOf<Integer<5>>(matrix);
    case Codec::kInt6: return KernelOf<Integer<6>>(matrix);
    case Codec::kInt8: return KernelOf<Integer<8>>(matrix);
    case Codec::kFp4: return KernelOf<Fp4>(matrix);
    case Codec::kIq4: return KernelOf<Iq4>(matrix);
    default:
      return precision == Precision::kCoarse ? KernelOf<UpperPlane>(matrix)
                                             : KernelOf<BothPlanes>(matrix);
  }
}

}  // namespace

void MultiplyIntegers(const PanelProduct& product, Precision precision, const InputBlock* inputs) {
  ChooseKernel(product.matrix, precision)(product, inputs);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
