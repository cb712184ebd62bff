#include "kernels/quant/scale_layout.h"

#include <cstring>

namespace bitsift {
namespace {

// A constant size turns the copy into one move.
void CopyNumber(std::span<const std::byte> numbers, int64_t index, int bytes, std::byte* to) {
  if (bytes == 1) *to = numbers[index];
  if (bytes == 2) std::memcpy(to, &numbers[2 * index], 2);
  if (bytes == 4) std::memcpy(to, &numbers[4 * index], 4);
}

}  // namespace

ScaleLayout::ScaleLayout(QuantFormat stored, int lanes, int64_t padded_columns)
    : format(PackedFormat(stored)), lanes(lanes) {
  if (!IsQuantized(format.codec)) return;
  groups = static_cast<int>(CeilDiv(padded_columns, format.group_size));
  group_bytes = lanes * (format.scale_bytes() + format.shift_bytes());
  span_bytes = lanes * 2 * format.span_factors();
  span_stride = span_bytes + static_cast<int>(kSpanColumns / format.group_size) * group_bytes;
  pack_bytes = int64_t{groups} * group_bytes + CeilDiv(padded_columns, kSpanColumns) * span_bytes;
}

void ScaleLayout::WriteLane(const QuantMatrix& source, int64_t row, std::byte* pack,
                            int lane) const {
  if (groups == 0) return;
  const int64_t scale_bytes = format.scale_bytes();
  const int64_t shift_bytes = format.shift_bytes();
  const auto scales = source.scales<std::byte>(row);
  const auto shifts = source.shifts<std::byte>(row);
  int64_t stored = 0;
  for (int64_t group = 0, column = 0; column < source.columns();
       ++group, column += format.group_size) {
    if (column == (stored + 1) * source.format().group_size) ++stored;
    std::byte* start = pack + GroupStart(group, column / kSpanColumns);
    CopyNumber(scales, stored, scale_bytes, start + lane * scale_bytes);
    CopyNumber(shifts, stored, shift_bytes, start + lanes * scale_bytes + lane * shift_bytes);
  }
  const int factors = format.span_factors();
  for (int64_t span = 0; span < source.spans(); ++span) {
    for (int64_t i = 0; i < factors; ++i) {
      CopyNumber(std::as_bytes(source.span_factors(row)), span * factors + i, 2,
                 pack + SpanStart(span) + 2 * (i * lanes + lane));
    }
  }
}

QuantParams ScaleLayout::ReadLane(const std::byte* pack, int lane, int64_t column) const {
  const int64_t span = column / kSpanColumns;
  const std::byte* scales = pack + GroupStart(column / format.group_size, span);
  const int64_t scale_bytes = format.scale_bytes();
  QuantParams::Places places{scales + lane * scale_bytes,
                             scales + lanes * scale_bytes + int64_t{lane} * format.shift_bytes()};
  if (span_bytes > 0) {
    places.span_scale = pack + SpanStart(span) + ptrdiff_t{2} * lane;
    places.span_offset = places.span_scale + ptrdiff_t{2} * lanes;
  }
  return QuantParams::Read(format, places);
}

}  // namespace bitsift
