// What comes before a GEMM: the norm of its inputs, their input map, and their rounding to int8.

#include <algorithm>

#include "kernels/cpu/vector/entries.h"
#include "kernels/cpu/vector/math.h"

namespace bitsift::cpu::BITSIFT_ISA {
namespace {

// An outlier is this many times a token's typical input. A block without one is then rounded to
// steps of at most a fifth of the typical input, and a block with one is rounded twice.
constexpr float kOutlierRatio = 24;

// Of one block. Magnitudes are compared as integers, so that a NaN wins and reaches the output.
[[gnu::always_inline]] inline float LargestMagnitude(const float* values) {
  Ints magnitudes{};
  for (int i = 0; i < kBlockColumns; i += kLanes)
    magnitudes = Max(magnitudes, Load<Ints>(values + i) & 0x7FFFFFFF);
  return __builtin_bit_cast(float, MaxOfLanes(magnitudes));
}

[[gnu::always_inline]] inline void QuantizeBlock(const float* values, float largest,
                                                 InputBlock& block) {
  constexpr int kVectors = kBlockColumns / kLanes;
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

// Rounding leaves at most half a step, so the largest remainder need not be looked for.
[[gnu::always_inline]] inline void QuantizeRemainder(const float* values, const InputBlock& rounded,
                                                     InputBlock& remainder) {
  float rest[kBlockColumns];
  for (int i = 0; i < kBlockColumns; i += kLanes)
    Store(Load(values + i) - LoadInt8(&rounded.values[i]) * rounded.scale, rest + i);
  QuantizeBlock(rest, rounded.scale / 2, remainder);
}

// With each magnitude cut off at `cap`. The values are padded with zeros to whole blocks.
float MeanMagnitude(const float* values, int64_t count, float cap) {
  Strip sums{};
  for (int64_t i = 0; i < count; i += kStrip) {
#pragma GCC unroll 2
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats magnitudes = Abs(Load(values + i + int64_t{v} * kLanes));
      sums[v] += magnitudes < cap ? magnitudes : Splat(cap);
    }
  }
  return SumOfLanes(sums[0] + sums[1]) / count;
}

// Other cores still hold these lines from the last GEMM. Stores would win them back one by one.
[[gnu::always_inline]] inline void FetchForWriting(const InputBlock* blocks, int64_t count) {
  const auto* bytes = reinterpret_cast<const std::byte*>(blocks);
  for (size_t line = 0; line < count * sizeof(InputBlock); line += kCacheLine)
    __builtin_prefetch(bytes + line, 1);
}

// Each stage is a long chain of dependent instructions. In loops of their own, those of
// neighbouring blocks overlap.
void QuantizeRun(const float* values, int64_t count, InputBlock* blocks) {
  FetchForWriting(blocks, count);
  float largest[kRunBlocks];
  for (int64_t i = 0; i < count; ++i) largest[i] = LargestMagnitude(values + i * kBlockColumns);
  for (int64_t i = 0; i < count; ++i)
    QuantizeBlock(values + i * kBlockColumns, largest[i], blocks[i]);
}

void QuantizeInput(const float* values, int64_t columns, IntegerInputs token) {
  // Without the cut, a few huge outliers would raise the mean enough to hide the others.
  const float mean = MeanMagnitude(values, columns, -kMinusInfinity);
  const float typical = MeanMagnitude(values, columns, 4 * mean);
  const float coarsest_scale = kOutlierRatio * typical / 127;
  const int64_t blocks = (columns + kBlockColumns - 1) / kBlockColumns;
  for (int64_t first = 0; first < blocks; first += kRunBlocks, token = token.From(1, 0)) {
    const int64_t count = std::min(kRunBlocks, blocks - first);
    QuantizeRun(values, count, token.blocks);
    uint32_t outlier_blocks = 0;
    for (int64_t i = 0; i < count; ++i, values += kBlockColumns) {
      if (token.blocks[i].scale > coarsest_scale) {
        QuantizeRemainder(values, token.blocks[i], token.remainders[i]);
        outlier_blocks |= 1U << i;
      }
    }
    *token.outlier_blocks = outlier_blocks;
  }
}

void SplitInput(const float* values, int64_t blocks, IntegerInputs token) {
  for (int64_t first = 0; first < blocks; first += kRunBlocks, token = token.From(1, 0)) {
    const int64_t count = std::min(kRunBlocks, blocks - first);
    const IntegerInputs remainder = token.From(0, 1);
    FetchForWriting(remainder.blocks, count);
    QuantizeRun(values, count, token.blocks);
    for (int64_t i = 0; i < count; ++i, values += kBlockColumns)
      QuantizeRemainder(values, token.blocks[i], remainder.blocks[i]);
    *token.outlier_blocks = *remainder.outlier_blocks = 0;
  }
}

}  // namespace

void PrepareInput(const InputWork& work, int64_t columns, float* row) {
  const LinearOp& op = *work.op;
  const auto [floats, integers, split] = work.prepared;
  const int64_t padded = (columns + kBlockColumns - 1) / kBlockColumns * kBlockColumns;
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
  if (integers.blocks == nullptr) return;
  if (split) return SplitInput(values, padded / kBlockColumns, integers.From(0, 2L * work.token));
  QuantizeInput(values, columns, integers.From(0, work.token));
}

}  // namespace bitsift::cpu::BITSIFT_ISA
