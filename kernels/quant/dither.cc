#include "kernels/quant/dither.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>
#include <vector>

#include "kernels/quant/float_formats.h"
#include "kernels/quant/grids.h"

namespace bitsift {
namespace {

// Rounds one row at a time. Its arrays are padded to whole groups.
class RowDitherer {
 public:
  explicit RowDitherer(QuantMatrix& copy)
      : copy_(copy),
        scales_(copy.groups()),
        dither_(copy.groups() * kGroup),
        weights_(dither_.size()),
        codes_(dither_.size()) {
    for (int64_t column = 0; column < std::ssize(dither_); ++column)
      dither_[column] = DitherOf(column);
  }

  void Round(const QuantMatrix& source, int64_t row) {
    source.DecodeRow(row, weights_);
    float factor = 0;
    for (int64_t group = 0; group < copy_.groups(); ++group) {
      scales_[group] = UnclippedScale(group);
      factor = std::max(factor, std::abs(scales_[group]));
    }
    copy_.set_row_factor(row, factor);
    for (int64_t group = 0; group < copy_.groups(); ++group) {
      const uint16_t stored = factor > 0 ? F16AwayFromZero(scales_[group] / factor) : 0;
      copy_.mutable_scales(row)[group] = stored;
      Encode(group, F16ToFloat(stored) * factor);
    }
    copy_.SetCodes(row, std::span(codes_).first(copy_.columns()));
  }

 private:
  static constexpr int64_t kGroup = kDitheredFormat.group_size;
  using Grid = grids::Integer<4>;

  static grids::Floats FourAt(const std::vector<float>& values, int64_t column) {
    grids::Floats four;
    std::memcpy(&four, &values[column], sizeof(four));
    return four;
  }

  static uint16_t F16AwayFromZero(float value) {
    const uint16_t nearest = FloatToF16(value);
    return nearest + (std::abs(F16ToFloat(nearest)) < std::abs(value) ? 1 : 0);
  }

  // The smallest that brings all the group's weights between -8 and 7, where no dither clips them.
  float UnclippedScale(int64_t group) const {
    grids::Floats lows{};
    grids::Floats highs{};
    for (int64_t i = group * kGroup; i < (group + 1) * kGroup; i += grids::kLanes) {
      lows = grids::Min(lows, FourAt(weights_, i));
      highs = grids::Max(highs, FourAt(weights_, i));
    }
    const float below = -std::min({lows[0], lows[1], lows[2], lows[3]});
    const float above = std::max({highs[0], highs[1], highs[2], highs[3]});
    const float size =
        std::max(std::max(below, above) / Grid::kZero, std::min(below, above) / (Grid::kZero - 1));
    return below >= above ? size : -size;
  }

  void Encode(int64_t group, float step) {
    const float divisor = step != 0 ? step : kInfinity;
    for (int64_t i = group * kGroup; i < (group + 1) * kGroup; i += grids::kLanes) {
      const grids::Ints codes = Grid::Encode(FourAt(weights_, i) / divisor - FourAt(dither_, i));
      const uint32_t bytes = codes[0] | codes[1] << 8 | codes[2] << 16 | codes[3] << 24;
      std::memcpy(&codes_[i], &bytes, sizeof(bytes));
    }
  }

  QuantMatrix& copy_;
  std::vector<float> scales_;
  std::vector<float> dither_;
  std::vector<float> weights_;
  std::vector<uint8_t> codes_;
};

}  // namespace

QuantMatrix DitheredCopy(QuantMatrix source, ThreadPool& pool) {
  constexpr int64_t kRowsWorthAThread = 256;
  QuantMatrix copy(kDitheredFormat, source.rows(), source.columns());
  // The source then decodes in the order of its columns.
  copy.set_input_map(source.input_map());
  source.set_input_map({});
  pool.ParallelFor(copy.rows(), kRowsWorthAThread, [&](int64_t begin, int64_t end, int /*thread*/) {
    RowDitherer ditherer(copy);
    for (int64_t row = begin; row < end; ++row) ditherer.Round(source, row);
  });
  return copy;
}

}  // namespace bitsift
