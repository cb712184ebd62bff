// The order in which the fast back ends keep scales, zero points and offsets.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quant/quant_matrix.h"

namespace bitsift {

// Kernels work on this many columns at a time, with one scale, or one for each half of the columns.
inline constexpr int64_t kScaleColumns = 2 * kGroupQuantum;

// The format as the back ends keep it. A group that is no multiple of kScaleColumns is cut into
// groups of kGroupQuantum, which repeat its scale and shift.
constexpr QuantFormat PackedFormat(QuantFormat format) {
  if (format.group_size % kScaleColumns != 0) format.group_size = kGroupQuantum;
  return format;
}

// A scale pack holds the quantization parameters of a few rows that a kernel reads together, each
// in a lane. It is one stream: for each group the scales of all lanes, and then their shifts. With
// two levels, a span's factors come before its groups in the same way. Every number keeps the type
// that the format gives it.
struct ScaleLayout {
  ScaleLayout() = default;
  // Padding, in columns and in lanes, has scales and shifts whose bits are zero.
  ScaleLayout(QuantFormat stored, int lanes, int64_t padded_columns);

  constexpr bool half_groups() const { return format.group_size == kGroupQuantum; }

  // Offsets from the start of a pack. `span` is the span in which `group` lies.
  constexpr int64_t GroupStart(int64_t group, int64_t span) const {
    return group * group_bytes + (span + 1) * span_bytes;
  }
  constexpr int64_t SpanStart(int64_t span) const { return span * span_stride; }

  void WriteLane(const QuantMatrix& source, int64_t row, std::byte* pack, int lane) const;
  QuantParams ReadLane(const std::byte* pack, int lane, int64_t column) const;

  QuantFormat format;
  int lanes = 0;
  int groups = 0;
  int group_bytes = 0;
  int span_bytes = 0;
  int span_stride = 0;
  int64_t pack_bytes = 0;
};

}  // namespace bitsift
