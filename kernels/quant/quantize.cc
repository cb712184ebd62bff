#include "kernels/quant/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/quant/grids.h"
#include "kernels/quant/stochastic.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

using grids::Floats;
using grids::Ints;
using grids::kLanes;
using grids::Max;
using grids::Min;
using grids::Splat;

Floats Load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

// The weight of the largest magnitude, and the farthest on the other side of zero, or zero.
std::pair<float, float> Extremes(std::span<const float> weights) {
  Floats low{};
  Floats high{};
  for (size_t i = 0; i < weights.size(); i += kLanes) {
    low = Min(low, Load(&weights[i]));
    high = Max(high, Load(&weights[i]));
  }
  const float lowest = std::min({low[0], low[1], low[2], low[3]});
  const float highest = std::max({high[0], high[1], high[2], high[3]});
  return highest > -lowest ? std::pair(highest, lowest) : std::pair(lowest, highest);
}

// Each lane tries one candidate, which gives the weights w the values q. A scale s then leaves an
// error of sum(ww) - s (2 sum(wq) - s sum(qq)), which is least at s = sum(wq) / sum(qq). In these
// sums the largest weight counts five times as much as a zero: models suffer more from a clipped
// large weight than its squared error says.
template <typename Grid>
float BestScale(std::span<const float> weights) {
  const auto [extreme, opposite] = Extremes(weights);
  if (std::abs(extreme) < std::numeric_limits<float>::min()) return 0;
  const float to_unit = 1 / extreme;

  constexpr bool kMayClip = !requires { Grid::kTop; };
  std::array targets = Grid::kTargets;
  if constexpr (!kMayClip) {
    const float limit = -Grid::kTop / std::max(-opposite * to_unit, 0.5F);
    for (Floats& target : targets) target = Max(target, Splat(limit));
  }

  constexpr size_t kVectors = Grid::kTargets.size();
  std::array<Floats, kVectors> products{};
  std::array<Floats, kVectors> squares{};
  for (const float weight : weights) {
    const Floats unit = Splat(weight * to_unit);
    const Floats importance = 1 + 4 * unit * unit;
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      const Floats rounded = Grid::Round(unit * targets[v]);
      const Floats counted = importance * rounded;
      products[v] += counted * unit;
      squares[v] += counted * rounded;
    }
  }

  float best_gain = 0;
  float best_scale = 0;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scales = kMayClip ? products[v] / squares[v] : 1 / targets[v];
    const Floats gains = scales * (2 * products[v] - scales * squares[v]);
    for (int lane = 0; lane < kLanes; ++lane) {
      best_scale = gains[lane] > best_gain ? scales[lane] : best_scale;
      best_gain = std::max(best_gain, gains[lane]);
    }
  }
  return best_scale * extreme;
}

// One row's work space. `weights` is padded with zeros to a multiple of kGroupQuantum.
struct Row {
  Row(const QuantMatrix& source, int64_t groups)
      : weights(RoundUp(source.columns(), kGroupQuantum)),
        scales(groups),
        codes(weights.size() * sizeof(float)) {}

  int64_t index = 0;
  std::vector<float> weights;
  std::vector<float> scales;
  std::vector<std::byte> codes;
};

// Eight codes fill a whole number of bytes, whatever their width.
void PackEight(Ints low, Ints high, int bits, std::byte* codes) {
  uint64_t halves[2] = {};
#pragma GCC unroll 4
  for (int lane = 0; lane < kLanes; ++lane) {
    halves[0] |= static_cast<uint64_t>(low[lane]) << lane * bits;
    halves[1] |= static_cast<uint64_t>(high[lane]) << lane * bits;
  }
  const __uint128_t eight = halves[0] | __uint128_t{halves[1]} << kLanes * bits;
  std::memcpy(codes, &eight, bits);
}

// encode(values, column) gives the codes of four weights, divided by their scale, from that column.
void QuantizeRow(Row& row, int bits, const auto& choose_scale, const auto& encode,
                 QuantMatrix& result) {
  const int64_t size = result.format().group_size;
  const auto end_of = [&](int64_t group) {
    return std::min((group + 1) * size, std::ssize(row.weights));
  };
  float factor = 0;
  for (int64_t group = 0; group < result.groups(); ++group) {
    row.scales[group] =
        choose_scale(std::span(row.weights).first(end_of(group)).subspan(group * size));
    factor = std::max(factor, std::abs(row.scales[group]));
  }
  result.set_row_factor(row.index, factor);
  for (int64_t group = 0; group < result.groups(); ++group) {
    const uint16_t stored = factor > 0 ? FloatToF16(row.scales[group] / factor) : 0;
    result.mutable_scales(row.index)[group] = stored;
    const float scale = F16ToFloat(stored) * factor;
    const auto four = [&](int64_t column) {
      return encode(Load(&row.weights[column]) / (scale != 0 ? scale : kInfinity), column);
    };
    for (int64_t column = group * size; column < end_of(group); column += 8) {
      PackEight(four(column), four(column + kLanes), bits, &row.codes[column / 8 * bits]);
    }
  }
  std::copy_n(row.codes.begin(), result.row_bytes(), result.mutable_codes(row.index).begin());
}

template <typename Grid>
[[gnu::flatten]] void RoundToNearest(Row& row, QuantMatrix& result) {
  const auto encode = [](Floats values, int64_t /*column*/) { return Grid::Encode(values); };
  QuantizeRow(row, Grid::kBits, BestScale<Grid>, encode, result);
}

void RoundAtRandom(const StochasticRounder& rounder, uint64_t seed, Row& row, QuantMatrix& result) {
  const uint64_t row_seed = RandomBits(seed, row.index);
  const auto encode = [&](Floats values, int64_t column) {
    Ints codes{};
    for (int i = 0; i < kLanes; ++i)
      codes[i] = rounder.Encode(values[i], RandomUnit(row_seed, column + i));
    return codes;
  };
  const auto choose_scale = [&](std::span<const float> group) { return rounder.ScaleFor(group); };
  QuantizeRow(row, InfoOf(result.format().codec).bits, choose_scale, encode, result);
}

void ConvertRow(Row& row, QuantMatrix& result) {
  const CodecInfo& codec = InfoOf(result.format().codec);
  for (int64_t column = 0; column < result.columns(); ++column) {
    const uint32_t code = codec.encode(row.weights[column]);
    std::memcpy(&row.codes[column * codec.bits / 8], &code, sizeof(code));
  }
  std::copy_n(row.codes.begin(), result.row_bytes(), result.mutable_codes(row.index).begin());
}

auto RowEncoder(Codec codec, Precision favoured) {
  if (codec == Codec::kInt4Plus4 && favoured == Precision::kFull)
    return &RoundToNearest<grids::Int4Plus4Full>;
  return grids::WithGrid(codec, []<typename Grid> { return &RoundToNearest<Grid>; }, &ConvertRow);
}

bool AllFinite(std::span<const float> weights) {
  Ints special{};
  for (size_t i = 0; i < weights.size(); i += kLanes) {
    special |= (Ints(Load(&weights[i])) & 0x7F800000) == 0x7F800000;
  }
  return (special[0] | special[1] | special[2] | special[3]) == 0;
}

// Decodes each row and hands it to `use`, unless it holds a weight that is not finite.
absl::Status ForEachRow(const QuantMatrix& source, int64_t groups, ThreadPool& pool,
                        absl::FunctionRef<void(Row&)> use) {
  constexpr int64_t kWeightsWorthAThread = 8192;
  std::atomic<bool> finite = true;
  pool.ParallelFor(source.rows(), CeilDiv(kWeightsWorthAThread, source.columns()),
                   [&](int64_t begin, int64_t end, int /*thread*/) {
                     Row row(source, groups);
                     for (row.index = begin; row.index < end && finite; ++row.index) {
                       source.DecodeRow(row.index, row.weights);
                       if (AllFinite(row.weights)) {
                         use(row);
                       } else {
                         finite = false;
                       }
                     }
                   });
  return finite ? absl::OkStatus() : Invalid("a weight is NaN or infinite");
}

// Whether a row has a code that is no number. Only the 8-bit floats have any.
bool HasSpecialCodes(Codec codec, std::span<const std::byte> codes) {
  if (codec != Codec::kFp8 && codec != Codec::kFp8E5m2) return false;
  const std::byte special{codec == Codec::kFp8 ? uint8_t{0x7F} : uint8_t{0x7C}};
  return std::ranges::any_of(codes, [&](std::byte code) { return (code & special) == special; });
}

// Looks at the scales, and decodes nothing.
absl::Status CheckQuantized(const QuantMatrix& matrix, ThreadPool& pool) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  std::atomic<bool> finite_scales = std::ranges::all_of(matrix.input_map().scales, is_finite);
  std::atomic<bool> finite_codes = true;
  pool.ParallelFor(matrix.rows(), 64, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t group = 0; group < matrix.groups(); ++group) {
        const QuantParams params = matrix.Params(row, group);
        if (!is_finite((params.scale + params.offset) * matrix.row_factor(row)))
          finite_scales = false;
      }
      if (HasSpecialCodes(matrix.format().codec, matrix.codes(row))) finite_codes = false;
    }
  });
  if (!finite_scales) return Invalid("a scale is NaN or infinite");
  return finite_codes ? absl::OkStatus() : Invalid("a weight is NaN or infinite");
}

absl::Status CheckTarget(QuantFormat format) {
  RETURN_IF_ERROR(CheckFormat(format));
  if (format.is_plain()) return absl::OkStatus();
  return Invalid("%s can be imported, but not made", FormatName(format));
}

}  // namespace

absl::Status CheckFinite(const QuantMatrix& matrix, ThreadPool& pool) {
  if (IsQuantized(matrix.format().codec)) return CheckQuantized(matrix, pool);
  return ForEachRow(matrix, 0, pool, [](Row& /*row*/) {});
}

absl::StatusOr<QuantMatrix> Quantize(const QuantMatrix& source, QuantFormat format,
                                     ThreadPool& pool, Precision favoured) {
  RETURN_IF_ERROR(CheckTarget(format));
  QuantMatrix result(format, source.rows(), source.columns());
  const auto encode = RowEncoder(format.codec, favoured);
  RETURN_IF_ERROR(
      ForEachRow(source, result.groups(), pool, [&](Row& row) { encode(row, result); }));
  if (!IsQuantized(format.codec) && !CheckFinite(result, pool).ok()) {
    return Invalid("a weight is too large for %s", FormatName(format));
  }
  return result;
}

absl::StatusOr<QuantMatrix> QuantizeStochastically(const QuantMatrix& source, QuantFormat format,
                                                   uint64_t seed, ThreadPool& pool) {
  if (!IsQuantized(format.codec)) {
    return Invalid("stochastic rounding needs a quantized format, got %s", FormatName(format));
  }
  RETURN_IF_ERROR(CheckTarget(format));
  QuantMatrix result(format, source.rows(), source.columns());
  const StochasticRounder rounder(format.codec);
  RETURN_IF_ERROR(ForEachRow(source, result.groups(), pool,
                             [&](Row& row) { RoundAtRandom(rounder, seed, row, result); }));
  return result;
}

}  // namespace bitsift
