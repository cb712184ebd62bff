#include "kernels/quant/quant_matrix.h"

#include <algorithm>
#include <cstring>
#include <numeric>

namespace bitsift {
namespace {

int64_t GroupsOf(QuantFormat format, int64_t columns) {
  return IsQuantized(format.codec) ? CeilDiv(columns, format.group_size) : 0;
}

int64_t RowBytesOf(QuantFormat format, int64_t columns) {
  return CeilDiv(columns * InfoOf(format.codec).bits, 8);
}

// A band of rows at a time, so that both sides use whole cache lines.
template <int Bytes>
void TransposeCodes(const std::byte* from, int64_t rows, int64_t columns, std::byte* to) {
  constexpr int64_t kBand = 32;
  for (int64_t band = 0; band < rows; band += kBand) {
    for (int64_t column = 0; column < columns; ++column) {
      for (int64_t row = band; row < std::min(rows, band + kBand); ++row) {
        std::memcpy(to + (column * rows + row) * Bytes, from + (row * columns + column) * Bytes,
                    Bytes);
      }
    }
  }
}

}  // namespace

QuantMatrix::QuantMatrix(QuantFormat format, int64_t rows, int64_t columns, const std::byte* codes)
    : format_(format),
      rows_(rows),
      columns_(columns),
      groups_(GroupsOf(format, columns)),
      row_bytes_(RowBytesOf(format, columns)),
      codes_(codes) {}

QuantMatrix::QuantMatrix(QuantFormat format, int64_t rows, int64_t columns)
    : QuantMatrix(format, rows, columns, nullptr) {
  storage_.resize(rows * row_bytes_);
  codes_ = storage_.data();
  scales_ = Plane(rows, groups_ * format.scale_bytes());
  shifts_ = Plane(rows, groups_ * format.shift_bytes());
  span_factors_ = Plane(rows, spans() * format.span_factors() * 2);
  if (IsQuantized(format.codec)) row_factors_.resize(rows, 1);
}

QuantMatrix QuantMatrix::View(Codec codec, int64_t rows, int64_t columns, const std::byte* codes) {
  return {{codec, 0}, rows, columns, codes};
}

int64_t QuantMatrix::BytesOf(QuantFormat format, int64_t rows, int64_t columns) {
  const int64_t factor_bytes = IsQuantized(format.codec) ? 4 : 0;
  const int64_t term_bytes =
      GroupsOf(format, columns) * (format.scale_bytes() + format.shift_bytes()) +
      CeilDiv(columns, kSpanColumns) * format.span_factors() * 2;
  return rows * (RowBytesOf(format, columns) + term_bytes + factor_bytes);
}

uint32_t QuantMatrix::Code(int64_t row, int64_t column) const {
  return ReadCode(codes(row).data(), InfoOf(format_.codec).bits, column);
}

void QuantMatrix::SetCode(int64_t row, int64_t column, uint32_t code) {
  const int bits = InfoOf(format_.codec).bits;
  const int64_t first_bit = column * bits;
  const int64_t touched = CeilDiv(first_bit % 8 + bits, 8);
  std::byte* place = &mutable_codes(row)[first_bit / 8];
  uint64_t word = 0;
  std::memcpy(&word, place, touched);
  word ^= uint64_t{code ^ Code(row, column)} << first_bit % 8;
  std::memcpy(place, &word, touched);
}

void QuantMatrix::SetCodes(int64_t row, std::span<const uint8_t> codes) {
  const int bits = InfoOf(format_.codec).bits;
  const std::span<std::byte> packed = mutable_codes(row);
  // Eight codes fill a whole number of bytes. Neighbours close up, in twos, fours and eights.
  const auto close_up = [bits](uint64_t eight) {
    constexpr uint64_t kBytes = 0x00FF00FF00FF00FF;
    constexpr uint64_t kShorts = 0x0000FFFF0000FFFF;
    eight = (eight & kBytes) | (eight >> 8 & kBytes) << bits;
    eight = (eight & kShorts) | (eight >> 16 & kShorts) << 2 * bits;
    return (eight & 0xFFFFFFFF) | eight >> 32 << 4 * bits;
  };
  int64_t column = 0;
  int64_t done = 0;
  // A copy of a constant size is one move, so all but the last few write too much.
  for (; done + 8 <= row_bytes_ && column + 8 <= columns_; column += 8, done += bits) {
    uint64_t eight = 0;
    std::memcpy(&eight, &codes[column], 8);
    eight = close_up(eight);
    std::memcpy(&packed[done], &eight, 8);
  }
  for (; column < columns_; ++column) SetCode(row, column, codes[column]);
}

QuantParams QuantMatrix::Params(int64_t row, int64_t group) const {
  QuantParams::Places places{scales<std::byte>(row).data() + group * format_.scale_bytes(),
                             shifts<std::byte>(row).data() + group * format_.shift_bytes()};
  if (const int factors = format_.span_factors(); factors > 0) {
    const int64_t span = group * format_.group_size / kSpanColumns;
    places.span_scale = std::as_bytes(span_factors(row).subspan(span * factors)).data();
    places.span_offset = places.span_scale + 2;
  }
  return QuantParams::Read(format_, places);
}

void QuantMatrix::DecodeRow(int64_t row, std::span<float> values, Precision precision) const {
  InfoOf(format_.codec).decode_run(codes(row).data(), values.first(columns_));
  if (precision == Precision::kCoarse && format_.codec == Codec::kInt4Plus4) {
    for (int64_t column = 0; column < columns_; ++column) {
      values[column] = CoarseValue(Code(row, column));
    }
  }
  for (int64_t group = 0; group < groups_; ++group) {
    const QuantParams params = Params(row, group);
    const int64_t first = group * format_.group_size;
    for (float& value : values.subspan(first, std::min(format_.group_size, columns_ - first))) {
      value = params.Apply(value) * row_factors_[row];
    }
  }
  if (input_map_.empty()) return;
  const std::vector<float> by_column(values.begin(), values.begin() + columns_);
  for (int64_t column = 0; column < columns_; ++column) {
    values[input_map_.InputOf(column)] = by_column[column] * input_map_.ScaleOf(column);
  }
}

QuantMatrix QuantMatrix::Transposed() const {
  QuantMatrix result(format_, columns_, rows_);
  const auto transpose = InfoOf(format_.codec).bits == 16 ? TransposeCodes<2> : TransposeCodes<4>;
  transpose(codes_, rows_, columns_, result.storage_.data());
  return result;
}

QuantMatrix QuantMatrix::Rows(int64_t first, int64_t count) const {
  std::vector<int64_t> rows(count);
  std::iota(rows.begin(), rows.end(), first);
  return Rows(rows);
}

QuantMatrix QuantMatrix::Rows(std::span<const int64_t> rows) const {
  QuantMatrix part(format_, std::ssize(rows), columns_);
  part.input_map_ = input_map_;
  for (int64_t i = 0; i < part.rows_; ++i) part.CopyRow(i, *this, rows[i]);
  return part;
}

void QuantMatrix::CopyRow(int64_t row, const QuantMatrix& source, int64_t source_row) {
  std::ranges::copy(source.codes(source_row), mutable_codes(row).begin());
  if (groups_ == 0) return;
  for (const auto plane :
       {&QuantMatrix::scales_, &QuantMatrix::shifts_, &QuantMatrix::span_factors_}) {
    std::ranges::copy((source.*plane).Row<std::byte>(source_row),
                      (this->*plane).Row<std::byte>(row).begin());
  }
  row_factors_[row] = source.row_factors_[source_row];
}

}  // namespace bitsift
