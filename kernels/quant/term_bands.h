// The order in which the fast back ends keep scales and shifts.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/quant/quant_matrix.h"

namespace bitsift {

// Their kernels work on this many columns at a time, with one set of terms or one for each half.
inline constexpr int64_t kTermColumns = 2 * kGroupQuantum;

// The format as they keep it: a group that is no multiple of kTermColumns repeats its terms.
constexpr QuantFormat BandedFormat(QuantFormat format) {
  if (format.group_size % kTermColumns != 0) format.group_size = kGroupQuantum;
  return format;
}

// A band is a few rows that a kernel reads together, each in a lane. Its terms are one stream: for
// each group the scales of all lanes, and then their shifts. With two levels, a span's factors come
// before its groups in the same way. Every number keeps the type that the format gives it.
struct TermBands {
  TermBands() = default;
  // Padding, in columns and in lanes, has terms whose bits are zero.
  TermBands(QuantFormat stored, int lanes, int64_t padded_columns);

  constexpr bool half_groups() const { return format.group_size == kGroupQuantum; }

  // From the start of a band. The group lies in that span.
  constexpr int64_t GroupStart(int64_t group, int64_t span) const {
    return group * group_bytes + (span + 1) * span_bytes;
  }
  constexpr int64_t SpanStart(int64_t span) const { return span * span_stride; }

  void WriteLane(const QuantMatrix& source, int64_t row, std::byte* band, int lane) const;
  GroupTerms ReadLane(const std::byte* band, int lane, int64_t column) const;

  QuantFormat format;
  int lanes = 0;
  int groups = 0;
  int group_bytes = 0;
  int span_bytes = 0;
  int span_stride = 0;
  int64_t band_bytes = 0;
};

}  // namespace bitsift
