// What comes before and after a product: the norm and rounding of inputs, and the finishing of
// outputs.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"
#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// One matrix's outputs for the tile, with their row factors and bias.
void Project(const LinearWork& work, const LinearTile& tile, Strip* products) {
  const PanelMatrix& matrix = *work.matrices[tile.matrix];
  const int64_t panel = tile.slice * matrix.panel_count + tile.panel;
  // They lie apart from the stream, so they are fetched while it is multiplied.
  const float* row_factors = matrix.row_factors + panel * kStrip;
  __builtin_prefetch(row_factors);
  __builtin_prefetch(row_factors + kStrip - 1);
  const PreparedInputs& inputs = work.inputs[tile.matrix];
  if (MultipliesInIntegers(matrix.codec)) {
    const int coarse = matrix.codec == Codec::kInt4Plus4 ? tile.coarse_tokens : 0;
    const auto from_token = [&](int token) {
      return IntegerInputs{inputs.integers + (tile.first_token + token) * kRunBlocks,
                           work.op->tokens * kRunBlocks};
    };
    if (coarse > 0)
      MultiplyIntegers({matrix, panel, coarse, products}, Precision::kCoarse, from_token(0));
    if (coarse < tile.tokens) {
      MultiplyIntegers({matrix, panel, tile.tokens - coarse, products + coarse}, Precision::kFull,
                       from_token(coarse));
    }
  } else {
    MultiplyFloats({matrix, panel, tile.tokens, products},
                   inputs.floats + tile.first_token * work.blocks * kBlockColumns);
  }
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
    const Floats factors = Load(row_factors + int64_t{v} * kLanes);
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
  Ints half_sums[2] = {};
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v, values += kLanes) {
    rounded[v] = Ints(MulAdd(Load(values), Splat(inverse), Splat(kRounder))) << 24 >> 24;
    half_sums[2 * v / kVectors] += rounded[v];
  }
  StoreBytes(rounded, block.values.data());
  block.scale = largest / 127;
  // Each half's sum fits 16 bits, so one pass across the lanes finds both.
  const int32_t both = SumOfLanes(half_sums[0] + (half_sums[0] + half_sums[1]) * 65536);
  const auto half_sum = static_cast<int16_t>(both);
  const int32_t sum = (both - half_sum) >> 16;
  block.minus_bias_sum = -InputBlock::kBias * sum;
  block.minus_bias_half_sum = -InputBlock::kBias * half_sum;
  block.scaled_sum = block.scale * sum;
  block.scaled_half_sum = block.scale * half_sum;
}

}  // namespace

void PrepareInput(const InputWork& work, int64_t columns, float* row) {
  const LinearOp& op = *work.op;
  const auto [floats, integers] = work.prepared;
  const int64_t blocks = (columns + kBlockColumns - 1) / kBlockColumns;
  const int64_t padded = blocks * kBlockColumns;
  const float* input =
      op.input + (op.input_rows != nullptr ? op.input_rows[work.token] : work.token) * columns;
  float* values = floats != nullptr ? floats + work.token * padded : row;
  float* normed = work.order != nullptr ? row : values;
  if (op.norm.kind == NormKind::kNone) {
    std::memcpy(normed, input, columns * sizeof(float));
  } else {
    Normalize(op.norm, input, columns, normed);
  }
  if (work.order != nullptr) {
    for (int64_t column = 0; column < columns; ++column)
      values[column] = normed[work.order[column]];
  }
  if (work.scales != nullptr) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      Store(LoadUpTo(values + i, columns - i) * LoadUpTo(work.scales + i, columns - i), values + i);
    }
  }
  std::memset(values + columns, 0, (padded - columns) * sizeof(float));
  if (integers == nullptr) return;
  for (int64_t block = 0; block < blocks; ++block) {
    QuantizeBlock(
        values + block * kBlockColumns,
        integers[(block / kRunBlocks * op.tokens + work.token) * kRunBlocks + block % kRunBlocks]);
  }
}

void Multiply(const LinearWork& work, const LinearTile& tile) {
  const LinearOp& op = *work.op;
  const int64_t rows = work.matrices[tile.matrix]->rows;
  Strip products[kTokensPerPass];
  Strip gated[kTokensPerPass];
  // Each token's outputs are far from the last one's, where the processor does not look ahead.
  for (int t = 0; t < tile.tokens; ++t) {
    const auto* strip =
        reinterpret_cast<const std::byte*>(op.output + (tile.first_token + t) * work.output_width +
                                           tile.first_row + tile.panel * kStrip);
    for (size_t line = 0; line < sizeof(Strip); line += kCacheLine) FetchToL2(strip + line);
  }
  Project(work, tile, products);
  if (op.gated) {
    LinearTile partner = tile;
    partner.matrix = 1;
    partner.first_row = rows;
    Project(work, partner, gated);
  }

  for (int t = 0; t < tile.tokens; ++t) {
    float* output = op.output + (tile.first_token + t) * work.output_width + tile.first_row;
    for (int v = 0; v < kStripVectors; ++v) {
      const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
      Floats values = Activate(op.activation, products[t][v]) * op.scale;
      if (op.gated) values *= gated[t][v];
      if (op.accumulate) values += LoadUpTo(output + row, rows - row);
      StoreUpTo(values, output + row, rows - row);
    }
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
