// Small integers times int8 inputs. A codec gives each lane four numbers at a time, one to a byte,
// of kBits at most. Their values are kStep * (number - kZero).

#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

constexpr int kQuads = kBlockColumns / 4;

template <int Bits>
struct Integer {
  using Reader = PanelReader<Bits>;
  static constexpr int kBits = Bits;
  static constexpr int kLowBit = Dot<Bits>::kCodesAtTop ? 8 - Bits : 0;
  static constexpr int kOne = 1 << kLowBit;
  static constexpr float kZero = kOne << (Bits - 1);
  static constexpr float kStep = 1.0F / kOne;
  static Ints Quad(const Block& block, int v, int quad) {
    return WholeQuad<Bits, kLowBit>(block.codes, v, quad);
  }
};

struct UpperPlane : Integer<4> {
  static constexpr float kZero = kCoarseZero * kOne;
  static constexpr float kStep = kCoarseStep / kOne;
};

struct BothPlanes : Integer<8> {
  using Reader = PanelReader<4, 4>;
  static constexpr float kZero = kInt4Plus4Zero;
  static Ints Quad(const Block& block, int v, int quad) {
    return PlaneQuad<0, 4, 4>(block.codes, v, quad) |
           PlaneQuad<0, 4, 0>(block.lower_codes, v, quad);
  }
};

// Codes of up to four bits for values that, times `Multiple`, are integers of `Bits` bits.
template <const auto& Values, int Multiple, int Bits>
struct Table : Integer<Bits> {
  static constexpr int kCodeBits = std::countr_zero(Values.size());
  using Reader = PanelReader<kCodeBits>;
  static constexpr float kStep = Integer<Bits>::kStep / Multiple;
  static constexpr std::array kNumbers = [] {
    std::array<uint8_t, 16> numbers{};
    for (size_t i = 0; i < Values.size(); ++i)
      numbers[i] = static_cast<uint8_t>(Values[i] / kStep + Integer<Bits>::kZero);
    return numbers;
  }();
  static Ints Quad(const Block& block, int v, int quad) {
    return LookUpBytes(kNumbers.data(), WholeQuad<kCodeBits>(block.codes, v, quad));
  }
};

constexpr std::array<float, 16> kFp4Values = {0, 0.5F,  1,  1.5F,  2,  3,  4,  6,
                                              0, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// A block as it comes from the stream.
template <typename Codec>
struct PackedBlock {
  Ints Quad(int v, int quad) const { return Codec::Quad(block, v, quad); }

  Block block;
};

// The stream of int8 has this form already.
struct DecodedBlock {
  Ints Quad(int v, int quad) const { return quads[quad][v]; }

  Ints quads[kQuads][kStripVectors];
};

// Up to kRunBlocks neighbouring blocks of a GEMM.
struct Run {
  int64_t blocks;
  const BlockParams* params;
  bool has_offsets;
  const InputBlock* inputs;  // [tokens][kRunBlocks]
};

// Adds the products of one of a block's `Parts`, each of which has its own scale.
template <typename Dot, int Tokens, int Parts>
[[gnu::always_inline]] inline void AddPart(const auto& block, int part, const BlockParams& params,
                                           bool has_offsets, const InputBlock* inputs,
                                           Floats (&totals)[Tokens][kStripVectors]) {
  const auto of_part = [part](auto whole, auto half) {
    return Parts == 1 ? Splat(whole) : part == 0 ? Splat(half) : Splat(whole) - Splat(half);
  };
  Ints sums[Tokens][kStripVectors];
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const InputBlock& input = inputs[t * kRunBlocks];
    sums[t][0] = sums[t][1] = Dot::Start(of_part(input.minus_bias_sum, input.minus_bias_half_sum));
  }
  // What `sums` had to give up, to make room.
  constexpr bool kCarries = Dot::kMostAdds < kQuads / Parts;
  Ints carried[Tokens][kStripVectors] = {};
  static_assert(2 * Dot::kMostAdds >= kQuads);
#pragma GCC unroll kDecodeUnroll
  for (int i = 0; i < kQuads / Parts; ++i) {
    const int quad = part * kQuads / Parts + i;
    const Ints weights[kStripVectors] = {block.Quad(0, quad), block.Quad(1, quad)};
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = Splat(Load<int32_t>(&inputs[t * kRunBlocks].values[size_t{4} * quad]));
#pragma GCC unroll 2
      for (int v = 0; v < kStripVectors; ++v) {
        if (kCarries && i == Dot::kMostAdds) {
          carried[t][v] = Dot::Widen(sums[t][v]);
          sums[t][v] = Ints{};
        }
        sums[t][v] = Dot::Add(sums[t][v], weights[v], four);
        KeepInRegister(sums[t][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const Floats scale = Splat(inputs[t * kRunBlocks].scale);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      Ints whole = Dot::Widen(sums[t][v]);
      if constexpr (kCarries) whole += carried[t][v];
      const Floats products = __builtin_convertvector(whole, Floats);
      totals[t][v] = MulAdd(products, params.scales[part][v] * scale, totals[t][v]);
    }
  }
  if (Dot::kRemovedBias != 0 && !has_offsets) return;
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const InputBlock& input = inputs[t * kRunBlocks];
    const Floats sum = of_part(input.scaled_sum, input.scaled_half_sum);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v)
      totals[t][v] = MulAdd(params.offsets[part][v], sum, totals[t][v]);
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
      AddPart<Dot, Tokens, Parts>(block, part, run.params[i], run.has_offsets, run.inputs + i,
                                  totals);
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) results[t] = {totals[t][0], totals[t][1]};
}

template <typename Dot, int Tokens, int Parts>
[[gnu::noinline]] void AddDecoded(const DecodedBlock* blocks, const Run& run, Lookahead& lookahead,
                                  Strip* results) {
  Lookahead ahead = lookahead;
  const auto next = [&]() -> const DecodedBlock& {
    ahead.Step();
    return *blocks++;
  };
  AddBlocks<Dot, Tokens, Parts>(next, run, results);
  lookahead = ahead;
}

// Adds what rounding left out of one token's blocks with outliers. `block_at` gives a run's blocks.
template <typename Dot, int Parts>
[[gnu::always_inline]] inline void AddRemainders(const auto& block_at, Run run,
                                                 const IntegerInputs& token, Strip* results) {
  for (uint32_t rest = *token.outlier_blocks; rest != 0; rest &= rest - 1) {
    const int i = __builtin_ctz(rest);
    AddBlocks<Dot, 1, Parts>([&]() -> decltype(auto) { return block_at(i); },
                             {1, run.params + i, run.has_offsets, token.remainders + i}, results);
  }
}

template <typename Dot, int Parts>
[[gnu::noinline]] void AddDecodedRemainders(const DecodedBlock* blocks, const Run& run,
                                            const IntegerInputs& inputs, int tokens,
                                            Strip* results) {
  const auto block_at = [blocks](int i) -> const DecodedBlock& { return blocks[i]; };
  for (int t = 0; t < tokens; ++t)
    AddRemainders<Dot, Parts>(block_at, run, inputs.From(0, t), results + t);
}

template <typename Codec, int Parts>
[[gnu::flatten]] void MultiplyAs(const PanelGemm& gemm, const IntegerInputs& all_inputs) {
  using CodecDot = Dot<Codec::kBits>;
  using Reader = typename Codec::Reader;
  const int64_t blocks = gemm.matrix.blocks;
  Reader reader(gemm);
  ScaleReader scale_reader(gemm.matrix, gemm.panel,
                           {Codec::kStep, Codec::kZero, CodecDot::kRemovedBias});
  const auto next = [&reader] { return PackedBlock<Codec>{reader.Next()}; };
  for (int t = 0; t < gemm.tokens; ++t) gemm.results[t] = {};
  const int tiles = (gemm.tokens + kIntegerTileTokens - 1) / kIntegerTileTokens;

  BlockParams params[kRunBlocks];
  DecodedBlock storage[kRunBlocks];
  for (int64_t first = 0; first < blocks; first += kRunBlocks) {
    const IntegerInputs inputs = all_inputs.From(first / kRunBlocks, 0);
    Run run{std::min(kRunBlocks, blocks - first), params, scale_reader.has_offsets(),
            inputs.blocks};
    scale_reader.Read(run.blocks, params);
    if (gemm.tokens == 1) {
      AddBlocks<CodecDot, 1, Parts>(next, run, gemm.results);
      const auto block_at = [&](int i) {
        return PackedBlock<Codec>{reader.Earlier(run.blocks - i)};
      };
      AddRemainders<CodecDot, Parts>(block_at, run, inputs, gemm.results);
      continue;
    }
    // One token in 16 bits, which waits for memory as one in 8 bits does.
    if (Codec::kBits == 8 && gemm.tokens == 2 &&
        (inputs.outlier_blocks[0] | inputs.outlier_blocks[1]) == 0) {
      const auto next_for_two = [&reader] { return PackedBlock<Codec>{reader.template Next<2>()}; };
      AddBlocks<CodecDot, 2, Parts>(next_for_two, run, gemm.results);
      continue;
    }
    Lookahead lookahead(reader.position() + kRunBlocks * Reader::kBlockBytes, Reader::kBlockBytes,
                        tiles);
    const DecodedBlock* decoded = storage;
    if constexpr (std::is_same_v<Codec, Integer<8>>) {
      decoded = reinterpret_cast<const DecodedBlock*>(reader.Skip(run.blocks));
    } else {
      for (int64_t i = 0; i < run.blocks; ++i) {
        const PackedBlock<Codec> block{reader.NextUnfetched()};
#pragma GCC unroll kDecodeUnroll
        for (int j = 0; j < kQuads * kStripVectors; ++j)
          storage[i].quads[j / 2][j % 2] = block.Quad(j % 2, j / 2);
      }
    }
    for (int done = 0; done < gemm.tokens; done += kIntegerTileTokens) {
      run.inputs = inputs.blocks + done * kRunBlocks;
      WithConstant<kIntegerTileTokens>(gemm.tokens - done, [&]<int Tokens> {
        AddDecoded<CodecDot, Tokens, Parts>(decoded, run, lookahead, gemm.results + done);
      });
    }
    AddDecodedRemainders<CodecDot, Parts>(decoded, run, inputs, gemm.tokens, gemm.results);
  }
}

template <typename Codec>
auto KernelOf(const PanelMatrix& matrix) {
  return matrix.scale_layout.half_groups() ? &MultiplyAs<Codec, 2> : &MultiplyAs<Codec, 1>;
}

auto ChooseKernel(const PanelMatrix& matrix, Precision precision) {
  switch (matrix.codec) {
    case Codec::kInt2: return KernelOf<Integer<2>>(matrix);
    case Codec::kInt3: return KernelOf<Integer<3>>(matrix);
    case Codec::kInt4: return KernelOf<Integer<4>>(matrix);
    case Codec::kInt5: return KernelOf<Integer<5>>(matrix);
    case Codec::kInt6: return KernelOf<Integer<6>>(matrix);
    case Codec::kInt8: return KernelOf<Integer<8>>(matrix);
    case Codec::kFp4: return KernelOf<Table<kFp4Values, 2, 5>>(matrix);
    case Codec::kIq2: return KernelOf<Table<kIq2Values, 1, 7>>(matrix);
    case Codec::kIq4: return KernelOf<Table<kIq4Values, 1, 8>>(matrix);
    default:
      return precision == Precision::kCoarse ? KernelOf<UpperPlane>(matrix)
                                             : KernelOf<BothPlanes>(matrix);
  }
}

}  // namespace

void MultiplyIntegers(const PanelGemm& gemm, Precision precision, const IntegerInputs& inputs) {
  ChooseKernel(gemm.matrix, precision)(gemm, inputs);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
