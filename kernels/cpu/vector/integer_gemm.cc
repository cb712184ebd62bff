// Small integers times int8 inputs. A codec gives each lane four numbers at a time, one to a byte,
// of kBits at most. Their values are kStep * (number - kZero).

#include "kernels/cpu/vector/block_products.h"
#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

template <int Bits>
struct Integer {
  using Reader = PanelReader<Bits>;
  static constexpr int kBits = Bits;
  static constexpr int kLowBit = Dot<Bits>::kCodesAtTop ? 8 - Bits : 0;
  static constexpr int kOne = 1 << kLowBit;
  static constexpr float kZero = kOne << (Bits - 1);
  static constexpr float kStep = 1.0F / kOne;
  static constexpr int32_t kFlipped = Dot<Bits>::kSignedCodes ? int32_t(0x80808080) : 0;
  static Ints Quad(const Block& block, int v, int quad) {
    return WholeQuad<Bits, kLowBit>(block.codes, v, quad) ^ kFlipped;
  }
};

struct BothPlanes : Integer<8> {
  using Reader = PanelReader<4, 4>;
  static constexpr float kZero = kInt4Plus4Zero;
  static Ints Quad(const Block& block, int v, int quad) {
    return (PlaneQuad<0, 4, 4>(block.codes, v, quad) |
            PlaneQuad<0, 4, 0>(block.lower_codes, v, quad)) ^
           kFlipped;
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
      numbers[i] = static_cast<uint8_t>(Values[i] / kStep + Integer<Bits>::kZero) ^
                   (Integer<Bits>::kFlipped & 0xFF);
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

// The same, which also leaves what it decodes for later tiles.
template <typename Codec>
struct KeptBlock {
  Ints Quad(int v, int quad) const { return kept.quads[quad][v] = Codec::Quad(block, v, quad); }

  Block block;
  QuadBlock& kept;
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
  SumProducts<Dot, kQuads / Parts>(block, part * kQuads / Parts, inputs, sums);
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const Floats scale = Splat(inputs[t * kRunBlocks].scale);
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats products = __builtin_convertvector(sums[t][v], Floats);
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
    ahead.Step<Tokens, kIntegerTileTokens>();
    return *blocks++;
  };
  AddBlocks<Dot, Tokens, Parts>(next, run, results);
  lookahead = ahead;
}

// Adds what rounding left out of the tokens' blocks with outliers. `block_at` gives a run's blocks.
template <typename Dot, int Parts>
[[gnu::always_inline]] inline void AddRemainders(const auto& block_at, const Run& run,
                                                 const IntegerInputs& inputs, int tokens,
                                                 Strip* results) {
  for (int t = 0; t < tokens; ++t) {
    const IntegerInputs token = inputs.From(0, t);
    for (uint32_t rest = *token.outlier_blocks; rest != 0; rest &= rest - 1) {
      const int i = __builtin_ctz(rest);
      AddBlocks<Dot, 1, Parts>([&]() -> decltype(auto) { return block_at(i); },
                               {1, run.params + i, run.has_offsets, token.remainders + i},
                               results + t);
    }
  }
}

// Adds a run for the tokens from `done` on, a tile at a time, and the remainders of all the tokens.
template <typename Dot, int Parts>
[[gnu::noinline]] void AddTiles(const DecodedBlock* blocks, Run run, const IntegerInputs& inputs,
                                int done, int tokens, Lookahead lookahead, Strip* results) {
  for (; done < tokens; done += kIntegerTileTokens) {
    run.inputs = inputs.blocks + done * kRunBlocks;
    WithConstant<kIntegerTileTokens>(tokens - done, [&]<int Tokens> {
      AddDecoded<Dot, Tokens, Parts>(blocks, run, lookahead, results + done);
    });
  }
  const auto block_at = [blocks](int i) -> const DecodedBlock& { return blocks[i]; };
  AddRemainders<Dot, Parts>(block_at, run, inputs, tokens, results);
}

constexpr bool kDecodesToQuads = std::is_same_v<DecodedBlock, QuadBlock>;

template <typename Codec>
constexpr bool kNeedsNoDecoding =
    std::is_same_v<Codec, Integer<8>> && kDecodesToQuads && !Dot<8>::kSignedCodes;

// A whole tile can decode in registers, and so never stop reading memory. That takes a kernel for
// each number of tokens, which only the default formats and their LM head get.
template <typename Codec, int Parts>
constexpr bool kStreamsATile =
    BITSIFT_TUNED_ISA && Parts == 1 && !kNeedsNoDecoding<Codec> &&
    (std::is_same_v<Codec, Integer<4>> || std::is_same_v<Codec, Integer<8>> ||
     std::is_same_v<Codec, BothPlanes>);

// Adds a run, decoding it in registers for all the tokens at once.
template <typename Codec, int Parts, int MostTokens>
[[gnu::always_inline]] inline void AddStreamed(typename Codec::Reader& reader, const Run& run,
                                               const IntegerInputs& inputs, int tokens,
                                               Strip* results) {
  using CodecDot = Dot<Codec::kBits>;
  WithConstant<MostTokens>(tokens, [&]<int Tokens> {
    const auto next = [&reader] { return PackedBlock<Codec>{reader.template Next<Tokens>()}; };
    AddBlocks<CodecDot, Tokens, Parts>(next, run, results);
  });
  const auto block_at = [&](int i) { return PackedBlock<Codec>{reader.Earlier(run.blocks - i)}; };
  AddRemainders<CodecDot, Parts>(block_at, run, inputs, tokens, results);
}

// Adds a run, decoding it once into the L1 cache for all the tiles.
template <typename Codec, int Parts>
[[gnu::always_inline]] inline void AddInTiles(typename Codec::Reader& reader, const Run& run,
                                              const IntegerInputs& inputs, int tokens,
                                              Strip* results) {
  using CodecDot = Dot<Codec::kBits>;
  constexpr int kBlockBytes = Codec::Reader::kBlockBytes;
  // Each tile fetches in proportion to its tokens, so that memory is read at an even rate.
  Lookahead lookahead(reader.position() + kRunBlocks * kBlockBytes,
                      kBlockBytes * kIntegerTileTokens, tokens);
  DecodedBlock storage[kRunBlocks];
  const DecodedBlock* decoded = storage;
  int done = 0;
  if constexpr (kNeedsNoDecoding<Codec>) {
    decoded = reinterpret_cast<const DecodedBlock*>(reader.Skip(run.blocks));
  } else if constexpr (kStreamsATile<Codec, Parts> && kDecodesToQuads) {
    auto* kept = storage;
    const auto next = [&] {
      lookahead.Step();
      return KeptBlock<Codec>{reader.NextUnfetched(), *kept++};
    };
    AddBlocks<CodecDot, kIntegerTileTokens, Parts>(next, run, results);
    done = kIntegerTileTokens;
  } else {
    for (int64_t i = 0; i < run.blocks; ++i)
      storage[i].Decode(PackedBlock<Codec>{reader.NextUnfetched()});
  }
  AddTiles<CodecDot, Parts>(decoded, run, inputs, done, tokens, lookahead, results);
}

template <typename Codec, int Parts>
[[gnu::flatten, gnu::noinline]] void MultiplyAs(const PanelGemm& gemm,
                                                const IntegerInputs& all_inputs, float step,
                                                float zero) {
  // Whole bytes may need inputs of 16 bits, where one token counts as two.
  constexpr int kRoundingsOfOneToken = Codec::kBits == 8 ? 2 : 1;
  constexpr int kMostStreamed =
      kStreamsATile<Codec, Parts> ? kIntegerTileTokens : kRoundingsOfOneToken;
  const int64_t blocks = gemm.matrix.blocks;
  typename Codec::Reader reader(gemm);
  ScaleReader scale_reader(gemm.matrix, gemm.panel, {step, zero, Dot<Codec::kBits>::kRemovedBias});
  Strip* results = ResultsOf(gemm);
  for (int t = 0; t < gemm.tokens; ++t) results[t] = {};

  BlockParams params[kRunBlocks];
  for (int64_t first = 0; first < blocks; first += kRunBlocks) {
    const IntegerInputs inputs = all_inputs.From(first / kRunBlocks, 0);
    const Run run{std::min(kRunBlocks, blocks - first), params, scale_reader.has_offsets(),
                  inputs.blocks};
    scale_reader.Read(run.blocks, params);
    if (gemm.tokens <= kMostStreamed) {
      AddStreamed<Codec, Parts, kMostStreamed>(reader, run, inputs, gemm.tokens, results);
    } else {
      AddInTiles<Codec, Parts>(reader, run, inputs, gemm.tokens, results);
    }
  }
}

template <typename Codec>
void MultiplyCodes(const PanelGemm& gemm, const IntegerInputs& inputs, float step = Codec::kStep,
                   float zero = Codec::kZero) {
  if (gemm.matrix.scale_layout.half_groups()) return MultiplyAs<Codec, 2>(gemm, inputs, step, zero);
  MultiplyAs<Codec, 1>(gemm, inputs, step, zero);
}

}  // namespace

void MultiplyIntegers(const PanelGemm& gemm, Precision precision, const IntegerInputs& inputs) {
  switch (gemm.matrix.codec) {
    case Codec::kInt2: return MultiplyCodes<Integer<2>>(gemm, inputs);
    case Codec::kInt3: return MultiplyCodes<Integer<3>>(gemm, inputs);
    case Codec::kInt4: return MultiplyCodes<Integer<4>>(gemm, inputs);
    case Codec::kInt5: return MultiplyCodes<Integer<5>>(gemm, inputs);
    case Codec::kInt6: return MultiplyCodes<Integer<6>>(gemm, inputs);
    case Codec::kInt8: return MultiplyCodes<Integer<8>>(gemm, inputs);
    case Codec::kFp4: return MultiplyCodes<Table<kFp4Values, 2, 5>>(gemm, inputs);
    case Codec::kIq2: return MultiplyCodes<Table<kIq2Values, 1, 7>>(gemm, inputs);
    case Codec::kIq4: return MultiplyCodes<Table<kIq4Values, 1, 8>>(gemm, inputs);
    default: break;
  }
  if (precision == Precision::kFull) return MultiplyCodes<BothPlanes>(gemm, inputs);
  // The upper plane alone is int4 with other values.
  constexpr int kOne = Integer<4>::kOne;
  MultiplyCodes<Integer<4>>(gemm, inputs, kCoarseStep / kOne, kCoarseZero * kOne);
}

}  // namespace bitsift::cpu::BITSIFT_ISA
