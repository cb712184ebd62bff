#include "kernels/quant/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "base/status.h"
#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

// Every 64-bit processor has vectors of this size, so one copy of the code serves all.
constexpr int kLanes = 4;
using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;

Floats Splat(float value) { return value - Floats{}; }
Floats Max(Floats a, Floats b) { return a > b ? a : b; }
Floats Min(Floats a, Floats b) { return a < b ? a : b; }

Floats Load(const float* from) {
  Floats values;
  std::memcpy(&values, from, sizeof(values));
  return values;
}

// A grid is a codec's values. It gives
//   Round      the nearest values
//   Encode     their codes
//   kTargets   the candidates: where a group's largest weight should land. One beyond the grid's
//              end clips that weight, for finer steps among the rest.
template <int Bits>
struct IntegerGrid {
  static constexpr int kBits = Bits;
  static constexpr float kZero = 1 << (Bits - 1);

  // Adding and subtracting this rounds a small float to an integer.
  static constexpr float kRounder = 0x1.8p23F;
  static Floats Round(Floats x) {
    return Min(Max(x, Splat(-kZero)), Splat(kZero - 1)) + kRounder - kRounder;
  }
  static Ints Encode(Floats x) { return __builtin_convertvector(Round(x) + kZero, Ints); }

  // The negative end, which is one step longer.
  static constexpr std::array kTargets = {Floats{1.0F, 0.75F, 0.5F, 0.25F} - kZero,
                                          Floats{0.0F, -0.25F, -0.5F, -0.8F} - kZero};
};

struct E4m3Grid {
  static constexpr int kBits = 8;
  static constexpr float kLargest = 448;

  static Floats Round(Floats x) {
    const Floats bounded = Min(Max(x, Splat(-kLargest)), Splat(kLargest));
    const Floats octave = Max(Floats(Ints(bounded) & 0x7F800000), Splat(0x1p-6F));
    const Floats rounder = octave * 0x1.8p20F;  // its last bit is worth an eighth of the octave
    return bounded + rounder - rounder;
  }
  static Ints Encode(Floats x) {
    return Ints{FloatToE4m3(x[0]), FloatToE4m3(x[1]), FloatToE4m3(x[2]), FloatToE4m3(x[3])};
  }

  // Each value of the top octave: the largest weight is exact, and the rest fall differently.
  static constexpr std::array kTargets = {Floats{448, 416, 384, 352}, Floats{320, 288, 256, 240}};
};

// The weight of the largest magnitude, with its sign.
float Extreme(std::span<const float> weights) {
  Floats low{};
  Floats high{};
  for (size_t i = 0; i < weights.size(); i += kLanes) {
    low = Min(low, Load(&weights[i]));
    high = Max(high, Load(&weights[i]));
  }
  const float lowest = std::min({low[0], low[1], low[2], low[3]});
  const float highest = std::max({high[0], high[1], high[2], high[3]});
  return highest > -lowest ? highest : lowest;
}

// Each lane tries one candidate. For the codes q that it gives the weights w, the best scale is
// sum(wq) / sum(qq), which leaves an error of sum(ww) - sum(wq)^2 / sum(qq). In these sums the
// largest weight counts five times as much as a zero: models suffer more from a clipped large
// weight than its squared error says.
template <typename Grid>
float BestScale(std::span<const float> weights) {
  const float extreme = Extreme(weights);
  if (std::abs(extreme) < std::numeric_limits<float>::min()) return 0;
  const float to_unit = 1 / extreme;

  constexpr size_t kVectors = Grid::kTargets.size();
  std::array<Floats, kVectors> products{};
  std::array<Floats, kVectors> squares{};
  for (const float weight : weights) {
    const Floats unit = Splat(weight * to_unit);
    const Floats importance = 1 + 4 * unit * unit;
#pragma GCC unroll 4
    for (size_t v = 0; v < kVectors; ++v) {
      const Floats rounded = Grid::Round(unit * Grid::kTargets[v]);
      const Floats counted = importance * rounded;
      products[v] += counted * unit;
      squares[v] += counted * rounded;
    }
  }

  float best_gain = 0;
  float best_scale = 0;
  for (size_t v = 0; v < kVectors; ++v) {
    const Floats scales = products[v] / squares[v];
    const Floats gains = scales * products[v];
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

  std::vector<float> weights;
  std::vector<float> scales;
  std::vector<std::byte> codes;
};

// Eight codes fill a whole number of bytes, whatever their width.
template <typename Grid>
void EncodeGroup(std::span<const float> weights, float scale, std::byte* codes) {
  const Floats divisor = Splat(scale != 0 ? scale : kInfinity);
  for (size_t i = 0; i < weights.size(); i += 8, codes += Grid::kBits) {
    const Ints low = Grid::Encode(Load(&weights[i]) / divisor);
    const Ints high = Grid::Encode(Load(&weights[i + kLanes]) / divisor);
    uint64_t word = 0;
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes; ++lane) {
      word |= static_cast<uint64_t>(low[lane]) << lane * Grid::kBits;
      word |= static_cast<uint64_t>(high[lane]) << (kLanes + lane) * Grid::kBits;
    }
    std::memcpy(codes, &word, Grid::kBits);
  }
}

template <typename Grid>
void QuantizeRow(Row& row, int64_t index, QuantMatrix& result) {
  const int64_t size = result.format().group_size;
  const auto group_weights = [&](int64_t group) {
    const std::span<const float> rest = std::span(row.weights).subspan(group * size);
    return rest.first(std::min(size, std::ssize(rest)));
  };
  float factor = 0;
  for (int64_t group = 0; group < result.groups(); ++group) {
    row.scales[group] = BestScale<Grid>(group_weights(group));
    factor = std::max(factor, std::abs(row.scales[group]));
  }
  result.set_row_factor(index, factor);
  for (int64_t group = 0; group < result.groups(); ++group) {
    const uint16_t scale = factor > 0 ? FloatToF16(row.scales[group] / factor) : 0;
    result.mutable_scales(index)[group] = scale;
    EncodeGroup<Grid>(group_weights(group), F16ToFloat(scale) * factor,
                      &row.codes[group * size * Grid::kBits / 8]);
  }
  std::copy_n(row.codes.begin(), result.row_bytes(), result.mutable_codes(index).begin());
}

void ConvertRow(Row& row, int64_t index, QuantMatrix& result) {
  const CodecInfo& codec = InfoOf(result.format().codec);
  for (int64_t column = 0; column < result.columns(); ++column) {
    const uint32_t code = codec.encode(row.weights[column]);
    std::memcpy(&row.codes[column * codec.bits / 8], &code, sizeof(code));
  }
  std::copy_n(row.codes.begin(), result.row_bytes(), result.mutable_codes(index).begin());
}

auto RowEncoder(Codec codec) {
  switch (codec) {
    case Codec::kInt8: return &QuantizeRow<IntegerGrid<8>>;
    case Codec::kInt4: return &QuantizeRow<IntegerGrid<4>>;
    case Codec::kFp8: return &QuantizeRow<E4m3Grid>;
    case Codec::kF32:
    case Codec::kF16:
    case Codec::kBf16: break;
  }
  return &ConvertRow;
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
                        absl::FunctionRef<void(Row&, int64_t)> use) {
  constexpr int64_t kWeightsWorthAThread = 8192;
  std::atomic<bool> finite = true;
  pool.ParallelFor(source.rows(), CeilDiv(kWeightsWorthAThread, source.columns()),
                   [&](int64_t begin, int64_t end, int /*thread*/) {
                     Row row(source, groups);
                     for (int64_t index = begin; index < end && finite; ++index) {
                       source.DecodeRow(index, row.weights);
                       if (AllFinite(row.weights)) {
                         use(row, index);
                       } else {
                         finite = false;
                       }
                     }
                   });
  return finite ? absl::OkStatus() : Invalid("a weight is NaN or infinite");
}

}  // namespace

absl::Status CheckFinite(const QuantMatrix& matrix, ThreadPool& pool) {
  return ForEachRow(matrix, 0, pool, [](Row& /*row*/, int64_t /*index*/) {});
}

absl::StatusOr<QuantMatrix> Quantize(const QuantMatrix& source, QuantFormat format,
                                     ThreadPool& pool) {
  QuantMatrix result(format, source.rows(), source.columns());
  const auto encode = RowEncoder(format.codec);
  RETURN_IF_ERROR(ForEachRow(source, result.groups(), pool,
                             [&](Row& row, int64_t index) { encode(row, index, result); }));
  if (!IsQuantized(format.codec) && !CheckFinite(result, pool).ok()) {
    return Invalid("a weight is too large for %s", FormatName(format));
  }
  return result;
}

}  // namespace bitsift
