// With the Hessian factored in the order of rounding, a row's output error is a sum of squares, one
// for each column: cost * (target - rounded)^2. A column's target is its weight, plus shares of the
// errors before it. So a group's candidate scales can be compared by what they really cost.
#include "server/quantize/methods/rounding.h"

#include <algorithm>
#include <array>
#include <optional>

#include "base/status.h"
#include "kernels/quant/grids.h"
#include "kernels/quant/quantize.h"

namespace bitsift::quantizer {
namespace {

using grids::Floats;

// Rows are rounded side by side, one in each lane.
constexpr int kVectors = 8;
constexpr int kLaneRows = kVectors * grids::kLanes;
using Lanes = std::array<Floats, kVectors>;
using LaneCodes = std::array<grids::Ints, kVectors>;

constexpr int kCandidates = 16;

float LaneOf(const Lanes& lanes, int64_t row) {
  return lanes[row / grids::kLanes][row % grids::kLanes];
}

template <typename Grid>
[[gnu::flatten]] LaneCodes EncodeLanes(const Lanes& values) {
  LaneCodes codes;
  for (int v = 0; v < kVectors; ++v) codes[v] = Grid::Encode(values[v]);
  return codes;
}

// A codec's values.
struct Alphabet {
  explicit Alphabet(Codec codec)
      : encode(grids::WithGrid(
            codec, []<typename Grid> { return &EncodeLanes<Grid>; }, decltype(encode){})) {
    const CodecInfo& info = InfoOf(codec);
    float lowest = 0;
    float highest = 0;
    for (uint32_t code = 0; code < 1U << info.bits; ++code) {
      const float value = values.emplace_back(info.decode(code));
      if (!std::isfinite(value)) continue;
      lowest = std::min(lowest, value);
      highest = std::max(highest, value);
    }
    // The fewer the codes, the more it pays to clip. Either end may take the largest weight.
    const float step = 2.0F / values.size();
    const float least = 1 - std::min(0.25F, 1.2F * step);
    const float most = 1 + 2.2F * step;
    for (int i = 0; i < kCandidates; ++i) {
      const float reach = least * std::pow(most / least, i / (kCandidates - 1.0F));
      landings[i] = reach * (i % 2 == 0 ? lowest : highest);
    }
  }

  LaneCodes (*encode)(const Lanes&);
  std::vector<float> values;
  std::array<float, kCandidates> landings;  // where each candidate puts a group's largest weight
};

// By position in the order of rounding.
struct Schedule {
  Indexes columns;
  Row costs;
  Matrix shares;  // of each earlier position's error; empty without feedback
};

// To the precision of an f16, at any magnitude.
Floats ElevenBits(Floats values) { return Floats((grids::Ints(values) + 0x1000) & ~0x1FFF); }

class BandRounder {
 public:
  // `given`, if not null, has the scales to use.
  BandRounder(const Schedule& schedule, const Alphabet& alphabet, const QuantMatrix* given,
              QuantMatrix& result)
      : schedule_(schedule),
        alphabet_(alphabet),
        given_(given),
        result_(result),
        weights_(result.columns()),
        starts_(result.columns()),
        errors_(result.columns()),
        codes_(result.columns()),
        scales_(result.groups()) {}

  void Round(const Matrix& weights, int64_t first_row, int64_t rows) {
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t at = 0; at < weights.cols(); ++at) {
        weights_[at][row / grids::kLanes][row % grids::kLanes] =
            weights(first_row + row, schedule_.columns[at]);
      }
    }
    const int64_t size = result_.format().group_size;
    for (begin_ = 0; begin_ < weights.cols(); begin_ = end_) {
      const int64_t group = schedule_.columns[begin_] / size;
      end_ = begin_ + std::min(size, weights.cols() - group * size);
      for (int64_t at = begin_; at < end_; ++at)
        starts_[at] = AddShares(weights_[at], at, 0, begin_);
      Lanes& scales = scales_[group];
      if (given_ == nullptr) scales = BestScales();
      for (int64_t row = 0; given_ != nullptr && row < rows; ++row) {
        scales[row / grids::kLanes][row % grids::kLanes] =
            given_->Params(first_row + row, group).scale * given_->row_factor(first_row + row);
      }
      for (Floats& scale : scales) scale = ElevenBits(scale);
      Try(scales);
    }
    for (int64_t row = 0; row < rows; ++row) Store(row, first_row + row);
  }

 private:
  Lanes AddShares(Lanes sums, int64_t at, int64_t from, int64_t to) const {
    if (schedule_.shares.size() == 0) return sums;
    const float* shares = &schedule_.shares(at, 0);
    for (int64_t earlier = from; earlier < to; ++earlier) {
#pragma GCC unroll kVectors
      for (int v = 0; v < kVectors; ++v) sums[v] += shares[earlier] * errors_[earlier][v];
    }
    return sums;
  }

  // The largest target that the group would have if it needed no rounding, with its sign.
  Lanes Extremes() {
    Lanes extremes{};
    for (int64_t at = begin_; at < end_; ++at) {
      const Lanes targets = AddShares(starts_[at], at, begin_, at);
      for (int v = 0; v < kVectors; ++v) {
        errors_[at][v] = weights_[at][v] - targets[v];
        extremes[v] =
            targets[v] * targets[v] > extremes[v] * extremes[v] ? targets[v] : extremes[v];
      }
    }
    return extremes;
  }

  // Rounds the group, and returns what that costs.
  Lanes Try(const Lanes& scales) {
    Lanes inverses;
    for (int v = 0; v < kVectors; ++v) inverses[v] = scales[v] != 0 ? 1 / scales[v] : Floats{};
    Lanes losses{};
    for (int64_t at = begin_; at < end_; ++at) {
      const Lanes targets = AddShares(starts_[at], at, begin_, at);
      Lanes units;
      for (int v = 0; v < kVectors; ++v) units[v] = targets[v] * inverses[v];
      codes_[at] = alphabet_.encode(units);
      const float* values = alphabet_.values.data();
      for (int v = 0; v < kVectors; ++v) {
        const grids::Ints code = codes_[at][v];
        const Floats rounded =
            scales[v] * Floats{values[code[0]], values[code[1]], values[code[2]], values[code[3]]};
        losses[v] += schedule_.costs[at] * (targets[v] - rounded) * (targets[v] - rounded);
        errors_[at][v] = weights_[at][v] - rounded;
      }
    }
    return losses;
  }

  Lanes BestScales() {
    const Lanes extremes = Extremes();
    Lanes best{};
    Lanes least_losses;
    least_losses.fill(grids::Splat(kInfinity));
    for (const float landing : alphabet_.landings) {
      Lanes scales;
      for (int v = 0; v < kVectors; ++v) scales[v] = ElevenBits(extremes[v] / landing);
      const Lanes losses = Try(scales);
      for (int v = 0; v < kVectors; ++v) {
        best[v] = losses[v] < least_losses[v] ? scales[v] : best[v];
        least_losses[v] = grids::Min(losses[v], least_losses[v]);
      }
    }
    return best;
  }

  // A power of two for the row keeps its scales exact, and below 1.
  void Store(int64_t lane, int64_t row) {
    float largest = 0;
    for (const Lanes& scales : scales_) largest = std::max(largest, std::abs(LaneOf(scales, lane)));
    int exponent = 0;
    std::frexp(largest, &exponent);
    result_.set_row_factor(row, std::ldexp(1.0F, exponent));
    for (int64_t group = 0; group < result_.groups(); ++group) {
      result_.mutable_scales(row)[group] =
          FloatToF16(std::ldexp(LaneOf(scales_[group], lane), -exponent));
    }
    for (int64_t at = 0; at < result_.columns(); ++at)
      result_.SetCode(row, schedule_.columns[at],
                      codes_[at][lane / grids::kLanes][lane % grids::kLanes]);
  }

  const Schedule& schedule_;
  const Alphabet& alphabet_;
  const QuantMatrix* given_;
  QuantMatrix& result_;
  std::vector<Lanes> weights_;
  std::vector<Lanes> starts_;  // the weights, with the shares of the groups before theirs
  std::vector<Lanes> errors_;
  std::vector<LaneCodes> codes_;
  std::vector<Lanes> scales_;
  int64_t begin_ = 0;  // of the group that is being rounded
  int64_t end_ = 0;
};

absl::StatusOr<QuantMatrix> RoundOnSchedule(const Matrix& weights, const Schedule& schedule,
                                            QuantFormat format, ThreadPool& pool) {
  RETURN_IF_ERROR(CheckFinite(ViewOf(weights), pool));
  // The scales of int4+4 must suit the upper plane, whose error is not the one that is fed back.
  std::optional<QuantMatrix> nested;
  if (format.codec == Codec::kInt4Plus4) {
    ASSIGN_OR_RETURN(nested, Quantize(ViewOf(weights), format, pool));
  }
  const Alphabet alphabet(format.codec);
  QuantMatrix result(format, weights.rows(), weights.cols());
  ForEachRun(weights.rows(), kLaneRows, pool, [&](int64_t first, int64_t count) {
    BandRounder(schedule, alphabet, nested ? &*nested : nullptr, result)
        .Round(weights, first, count);
  });
  return result;
}

Indexes ActivationOrder(const Matrix& hessian, int64_t group_size) {
  std::vector<float> largest(CeilDiv(hessian.rows(), group_size));
  for (int64_t i = 0; i < hessian.rows(); ++i)
    largest[i / group_size] = std::max(largest[i / group_size], hessian(i, i));
  Indexes columns = Ascending(hessian.rows());
  std::ranges::sort(columns, {}, [&](int64_t i) {
    return std::tuple(-largest[i / group_size], i / group_size, -hessian(i, i), i);
  });
  return columns;
}

}  // namespace

absl::StatusOr<QuantMatrix> RoundWeighted(const Matrix& weights, const Row& importance,
                                          QuantFormat format, ThreadPool& pool) {
  if (!IsQuantized(format.codec)) return Quantize(ViewOf(weights), format, pool);
  return RoundOnSchedule(weights, {Ascending(weights.cols()), importance}, format, pool);
}

absl::StatusOr<QuantMatrix> RoundWithFeedback(const Matrix& weights, const Matrix& hessian,
                                              QuantFormat format, ThreadPool& pool) {
  if (!IsQuantized(format.codec)) return Quantize(ViewOf(weights), format, pool);
  const int64_t size = hessian.rows();
  Schedule schedule{ActivationOrder(hessian, format.group_size), Row(size), Matrix(size, size)};
  // Factored from the last column to the first, it needs no inverse.
  const Indexes backwards(schedule.columns.rbegin(), schedule.columns.rend());
  ASSIGN_OR_RETURN(const Cholesky factor,
                   Cholesky::Of(ColumnsOf(RowsOf(hessian, backwards), backwards)));
  for (int64_t at = 0; at < size; ++at) {
    const int64_t own = size - 1 - at;
    schedule.costs[at] = factor(own, own) * factor(own, own);
    for (int64_t earlier = 0; earlier < at; ++earlier)
      schedule.shares(at, earlier) = factor(size - 1 - earlier, own) / factor(own, own);
  }
  return RoundOnSchedule(weights, schedule, format, pool);
}

}  // namespace bitsift::quantizer
