// Panels of packed weights times tokens. A codec is a struct that decodes one vector.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

constexpr int kCacheLine = 64;
constexpr int kScaleBytes = 2 * kStrip;

// Far enough ahead to cover the latency of memory. The hardware's prefetcher stops at each page.
constexpr int kPrefetchBytes = 2048;

// An integer codec gives each lane four codes at a time, one to a byte.
struct Int4 {
  using Dot = NibbleDot;
  static constexpr int kBits = 4;
  static Ints Quad(Ints unit, int index) { return unit >> (4 * index) & 0x0F0F0F0F; }
};

struct Int8 {
  using Dot = ByteDot;
  static constexpr int kBits = 8;
  static Ints Quad(Ints unit, int /*index*/) { return unit; }
};

// A float codec gives each lane one value. If it has scales, they are multiplied by kScaleFactor.
template <int Bits, Floats (*DecodeVector)(const void*), int ScaleFactor = 0>
struct FloatCodec {
  static constexpr int kBits = Bits;
  static constexpr float kScaleFactor = ScaleFactor;
  static constexpr bool kScaled = ScaleFactor != 0;
  static Floats Decode(const std::byte* codes) { return DecodeVector(codes); }
};

template <typename Codec>
constexpr int kBlockBytes = kStrip * kBlockColumns * Codec::kBits / 8;

template <int Bytes>
void Prefetch(const std::byte* stream) {
#pragma GCC unroll 16
  for (int line = 0; line < Bytes; line += kCacheLine)
    __builtin_prefetch(stream + kPrefetchBytes + line);
}

// Adds one block's products. `inputs` is the first token's block, and the next token's is `stride`
// further.
template <typename Codec, int Tokens>
[[gnu::always_inline]] inline void AddIntegerBlock(const std::byte* codes, const std::byte* scales,
                                                   const InputBlock* inputs, int64_t stride,
                                                   Strip* totals) {
  constexpr int kQuadsPerUnit = 8 / Codec::kBits;
  Ints sums[Tokens][kStripVectors] = {};
#pragma GCC unroll 8
  for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
    Ints weights[kStripVectors];
    for (int v = 0; v < kStripVectors; ++v) {
      const std::byte* unit = codes + (quad / kQuadsPerUnit * kStripVectors + v) * sizeof(Ints);
      weights[v] = Codec::Quad(Load<Ints>(unit), quad % kQuadsPerUnit);
    }
#pragma GCC unroll 8
    for (int t = 0; t < Tokens; ++t) {
      const Ints four = Splat(Load<int32_t>(&inputs[t * stride].values[size_t{4} * quad]));
      for (int v = 0; v < kStripVectors; ++v) {
        sums[t][v] = Codec::Dot::Add(sums[t][v], weights[v], four);
        KeepInRegister(sums[t][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) {
    const InputBlock& block = inputs[t * stride];
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats sum = __builtin_convertvector(Codec::Dot::Finish(sums[t][v], block.sum), Floats);
      totals[t][v] = MulAdd(sum, LoadF16(scales + v * kScaleBytes / kStripVectors) * block.scale,
                            totals[t][v]);
    }
  }
}

template <typename Codec, int Tokens>
[[gnu::noinline]] void MultiplyIntegers(const PanelMatrix& matrix, const std::byte* stream,
                                        const InputBlock* inputs, Strip* products) {
  Strip totals[Tokens] = {};
  for (int64_t block = 0; block < matrix.blocks;) {
    const std::byte* scales = stream;
    stream += kScaleBytes;
    for (const int64_t end = std::min(matrix.blocks, block + matrix.group_blocks); block < end;
         ++block) {
      Prefetch<kBlockBytes<Codec> + kScaleBytes>(stream);
      AddIntegerBlock<Codec, Tokens>(stream, scales, inputs + block, matrix.blocks, totals);
      stream += kBlockBytes<Codec>;
    }
  }
  for (int t = 0; t < Tokens; ++t) products[t] = totals[t];
}

template <typename Codec, int Tokens>
[[gnu::noinline]] void MultiplyFloats(const PanelMatrix& matrix, const std::byte* stream,
                                      const float* inputs, Strip* products) {
  constexpr int kVectorBytes = kLanes * Codec::kBits / 8;
  const int64_t columns = matrix.blocks * kBlockColumns;
  Floats totals[Tokens][kStripVectors] = {};
  for (int64_t column = 0; column < columns;) {
    Strip scales{};
    if constexpr (Codec::kScaled) {
      for (int v = 0; v < kStripVectors; ++v) {
        scales[v] = LoadF16(stream + v * kScaleBytes / kStripVectors) * Codec::kScaleFactor;
      }
      stream += kScaleBytes;
    }
    for (const int64_t end = std::min(columns, column + matrix.group_blocks * kBlockColumns);
         column < end; ++column) {
      Prefetch<kStripVectors * kVectorBytes>(stream);
      Strip weights;
      for (int v = 0; v < kStripVectors; ++v, stream += kVectorBytes) {
        weights[v] = Codec::kScaled ? Codec::Decode(stream) * scales[v] : Codec::Decode(stream);
      }
#pragma GCC unroll 8
      for (int t = 0; t < Tokens; ++t) {
        const Floats input = Splat(inputs[t * columns + column]);
        for (int v = 0; v < kStripVectors; ++v)
          totals[t][v] = MulAdd(weights[v], input, totals[t][v]);
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < Tokens; ++t) products[t] = {totals[t][0], totals[t][1]};
}

template <typename Codec>
void MultiplyPanelAs(const LinearWork& work, const PanelMatrix& matrix, const LinearTile& tile,
                     Strip* products) {
  constexpr bool kIntegers = requires { typename Codec::Dot; };
  constexpr int kMost = kIntegers ? kIntegerTileTokens : kFloatTileTokens;
  const std::byte* panel = matrix.panels + tile.panel * matrix.panel_bytes;
  for (int done = 0; done < tile.tokens; done += kMost) {
    const int64_t first_block = (tile.first_token + done) * work.blocks;
    WithConstant<kMost>(tile.tokens - done, [&]<int Tokens> {
      if constexpr (kIntegers) {
        MultiplyIntegers<Codec, Tokens>(matrix, panel, work.integers + first_block,
                                        products + done);
      } else {
        MultiplyFloats<Codec, Tokens>(matrix, panel, work.floats + first_block * kBlockColumns,
                                      products + done);
      }
    });
  }
}

constexpr auto PanelKernel(Codec codec) {
  switch (codec) {
    case Codec::kInt4: return &MultiplyPanelAs<Int4>;
    case Codec::kInt8: return &MultiplyPanelAs<Int8>;
    case Codec::kFp8: return &MultiplyPanelAs<FloatCodec<8, LoadE4m3AsF16, kE4m3OverF16>>;
    case Codec::kF16: return &MultiplyPanelAs<FloatCodec<16, LoadF16>>;
    case Codec::kBf16: return &MultiplyPanelAs<FloatCodec<16, LoadBf16>>;
    case Codec::kF32: break;
  }
  return &MultiplyPanelAs<FloatCodec<32, Load<Floats>>>;
}

// One matrix's outputs for the tile, with their row factors and bias.
void Project(const LinearWork& work, const LinearTile& tile, Strip* products) {
  const PanelMatrix& matrix = *work.matrices[tile.matrix];
  PanelKernel(matrix.codec)(work, matrix, tile, products);
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
    const Floats factors = Load(matrix.row_factors + row);
    const float* bias = work.op->bias;
    const Floats offsets =
        bias != nullptr ? LoadUpTo(bias + tile.first_row + row, matrix.rows - row) : Floats{};
    for (int t = 0; t < tile.tokens; ++t) products[t][v] = MulAdd(products[t][v], factors, offsets);
  }
}

void QuantizeBlock(const float* values, InputBlock& block) {
  constexpr int kVectors = kBlockColumns / kLanes;
  // Magnitudes are compared as integers, so that a NaN wins and reaches the output.
  Ints magnitudes{};
  for (int i = 0; i < kBlockColumns; i += kLanes)
    magnitudes = Max(magnitudes, Load<Ints>(values + i) & 0x7FFFFFFF);
  const auto largest = __builtin_bit_cast(float, MaxOfLanes(magnitudes));
  const float inverse = largest > 1e-36F ? 127 / largest : 0;

  Ints rounded[kVectors];
  Ints sums{};
  for (int v = 0; v < kVectors; ++v, values += kLanes) {
    rounded[v] = Ints(MulAdd(Load(values), Splat(inverse), Splat(kRounder))) << 24 >> 24;
    sums += rounded[v];
  }
  StoreBytes(rounded, block.values.data());
  block.scale = largest / 127;
  block.sum = SumOfLanes(sums);
}

}  // namespace

void PrepareInput(const LinearWork& work, int token, float* row) {
  const LinearOp& op = *work.op;
  const int64_t columns = work.matrices[0]->columns;
  const int64_t padded = work.blocks * kBlockColumns;
  const float* input =
      op.input + (op.input_rows != nullptr ? op.input_rows[token] : token) * columns;
  if (work.floats != nullptr) row = work.floats + token * padded;
  if (op.norm.kind == NormKind::kNone) {
    std::memcpy(row, input, columns * sizeof(float));
  } else {
    Normalize(op.norm, input, columns, row);
  }
  std::memset(row + columns, 0, (padded - columns) * sizeof(float));
  if (work.integers == nullptr) return;
  for (int64_t block = 0; block < work.blocks; ++block) {
    QuantizeBlock(row + block * kBlockColumns, work.integers[token * work.blocks + block]);
  }
}

void Multiply(const LinearWork& work, const LinearTile& tile) {
  const LinearOp& op = *work.op;
  const int64_t rows = work.matrices[tile.matrix]->rows;
  Strip products[kTokensPerPass];
  Strip gated[kTokensPerPass];
  Project(work, tile, products);
  if (op.gated) Project(work, {1, tile.panel, rows, tile.first_token, tile.tokens}, gated);

  for (int t = 0; t < tile.tokens; ++t) {
    float* output = op.output + (tile.first_token + t) * work.output_width + tile.first_row;
    for (int v = 0; v < kStripVectors; ++v) {
      const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
      Floats values = Activate(op.activation, products[t][v]);
      if (op.gated) values *= gated[t][v];
      if (op.accumulate) values += LoadUpTo(output + row, rows - row);
      StoreUpTo(values, output + row, rows - row);
    }
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
