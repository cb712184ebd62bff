// A tile of a GEMM, and its epilogue: row factors, bias, activation, gate and residual.

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"
#include "kernels/cpu/vector/panel_reader.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

[[gnu::noinline]] void MultiplySplit(const LinearWork& work, const PanelGemm& gemm,
                                     Precision precision, const IntegerInputs& inputs) {
  Strip halves[2 * kTokensPerPass];
  work.multiply_integers({gemm.matrix, gemm.panel, 2 * gemm.tokens, halves}, precision, inputs);
  for (int64_t t = 0; t < gemm.tokens; ++t) {
    for (int v = 0; v < kStripVectors; ++v)
      ResultsOf(gemm)[t][v] = halves[2 * t][v] + halves[2 * t + 1][v];
  }
}

[[gnu::always_inline]] inline void MultiplyTokens(const LinearWork& work, const PanelGemm& gemm,
                                                  Precision precision, const PreparedInputs& inputs,
                                                  int64_t first_token) {
  if (gemm.tokens == 0) return;
  if (inputs.split)
    return MultiplySplit(work, gemm, precision, inputs.integers.From(0, 2 * first_token));
  work.multiply_integers(gemm, precision, inputs.integers.From(0, first_token));
}

// One matrix's outputs for the tile, with their row factors and bias.
void Project(const LinearWork& work, const LinearTile& tile, Strip* sums) {
  const PanelMatrix& matrix = *work.matrices[tile.matrix];
  const int64_t panel = tile.slice * matrix.panel_count + tile.panel;
  // Row factors and biases lie apart from the weights, so they are fetched during the
  // multiplication.
  const float* row_factors = matrix.row_factors + panel * kStrip;
  __builtin_prefetch(row_factors);
  __builtin_prefetch(row_factors + kStrip - 1);
  const float* bias = work.op->bias;
  if (bias != nullptr) {
    bias += tile.slice * work.output_width * (work.op->gated ? 2 : 1);
    __builtin_prefetch(bias + tile.first_row + tile.panel * kStrip);
    __builtin_prefetch(bias + tile.first_row + tile.panel * kStrip + kStrip - 1);
  }
  const PreparedInputs& inputs = work.inputs[tile.matrix];
  if (MultipliesInIntegers(matrix.codec)) {
    const int coarse = matrix.codec == Codec::kInt4Plus4 ? tile.coarse_tokens : 0;
    MultiplyTokens(work, {matrix, panel, coarse, sums}, Precision::kCoarse, inputs,
                   tile.first_token);
    MultiplyTokens(work, {matrix, panel, tile.tokens - coarse, sums + coarse}, Precision::kFull,
                   inputs, tile.first_token + coarse);
  } else {
    MultiplyFloats({matrix, panel, tile.tokens, sums},
                   inputs.floats + tile.first_token * work.blocks * kBlockColumns);
  }
  for (int v = 0; v < kStripVectors; ++v) {
    const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
    const Floats factors = Load(row_factors + int64_t{v} * kLanes);
    const Floats offsets =
        bias != nullptr ? LoadUpTo(bias + tile.first_row + row, matrix.rows - row) : Floats{};
    for (int t = 0; t < tile.tokens; ++t) sums[t][v] = MulAdd(sums[t][v], factors, offsets);
  }
}

// The second factor of Activation::kClampedSwiglu. A NaN stays one.
void ClampUps(int tokens, Strip* ups) {
  const Floats limit = Splat(kSwigluLimit);
  for (int t = 0; t < tokens; ++t) {
    for (Floats& up : ups[t]) up = Max(-limit, up > limit ? limit : up) + 1;
  }
}

}  // namespace

void Multiply(const LinearWork& work, const LinearTile& tile) {
  const LinearOp& op = *work.op;
  const int64_t rows = work.matrices[tile.matrix]->rows;
  Strip sums[kTokensPerPass];
  Strip ups[kTokensPerPass];
  // Each token's outputs are far from the last one's, where the processor does not look ahead.
  for (int t = 0; t < tile.tokens; ++t) {
    const auto* strip =
        reinterpret_cast<const std::byte*>(op.output + (tile.first_token + t) * work.output_width +
                                           tile.first_row + tile.panel * kStrip);
    for (size_t line = 0; line < sizeof(Strip); line += kCacheLine) FetchToL2(strip + line);
  }
  Project(work, tile, sums);
  if (op.gated) {
    LinearTile partner = tile;
    partner.matrix = 1;
    partner.first_row = rows;
    Project(work, partner, ups);
    if (op.activation == Activation::kClampedSwiglu) ClampUps(tile.tokens, ups);
  }

  for (int t = 0; t < tile.tokens; ++t) {
    float* output = op.output + (tile.first_token + t) * work.output_width + tile.first_row;
    for (int v = 0; v < kStripVectors; ++v) {
      const int64_t row = tile.panel * kStrip + int64_t{v} * kLanes;
      Floats values = Activate(op.activation, sums[t][v]) * op.scale;
      if (op.gated) values *= ups[t][v];
      if (op.accumulate) values += LoadUpTo(output + row, rows - row);
      StoreUpTo(values, output + row, rows - row);
    }
  }
}

}  // namespace bitsift::cpu::BITSIFT_ISA
