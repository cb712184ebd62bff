#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/quant/codec.h"

namespace bitsift {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// A weight matrix with a row for each output, in the one form that every back end loads:
//
//   weight[r][c] = decode(code[r][c]) * scale[r][c / group_size] * row_factor[r]
//
// Codes are little-endian and fill each byte from its low bit; every row starts on a byte. Scales
// are signed f16, and the last group of a row may be short. The row factor carries the magnitude,
// so that scales stay within [-1, 1] whatever the weights are. Unquantized codecs have neither.
class QuantMatrix {
 public:
  // A matrix that owns its storage, all bits zero.
  QuantMatrix(QuantFormat format, int64_t rows, int64_t columns);

  // An unquantized matrix over `codes`, which need no alignment and must outlive it.
  static QuantMatrix View(Codec codec, int64_t rows, int64_t columns, const std::byte* codes);

  // Seeded codes and scales whose weights have about this standard deviation.
  static QuantMatrix Random(QuantFormat format, int64_t rows, int64_t columns, float deviation,
                            uint64_t seed);

  // The bytes of codes, scales and factors of such a matrix.
  static int64_t BytesOf(QuantFormat format, int64_t rows, int64_t columns);

  QuantMatrix(QuantMatrix&&) = default;
  QuantMatrix& operator=(QuantMatrix&&) = default;

  QuantFormat format() const { return format_; }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t groups() const { return groups_; }  // in each row
  int64_t row_bytes() const { return row_bytes_; }
  int64_t bytes() const { return BytesOf(format_, rows_, columns_); }

  std::span<const std::byte> codes(int64_t row) const {
    return {codes_ + row * row_bytes_, static_cast<size_t>(row_bytes_)};
  }
  std::span<const uint16_t> scales(int64_t row) const {
    return std::span(scales_).subspan(row * groups_, groups_);
  }
  float row_factor(int64_t row) const { return row_factors_.empty() ? 1 : row_factors_[row]; }

  // For a matrix that owns its storage. Different rows may be written from different threads.
  std::span<std::byte> mutable_codes(int64_t row) {
    return std::span(storage_).subspan(row * row_bytes_, row_bytes_);
  }
  std::span<uint16_t> mutable_scales(int64_t row) {
    return std::span(scales_).subspan(row * groups_, groups_);
  }
  void set_row_factor(int64_t row, float factor) { row_factors_[row] = factor; }
  void SetCode(int64_t row, int64_t column, uint32_t code);

  uint32_t Code(int64_t row, int64_t column) const;

  // Writes the row's weights to `values`, which holds columns().
  void DecodeRow(int64_t row, std::span<float> values,
                 Precision precision = Precision::kFull) const;

  // A copy of an unquantized matrix, with rows and columns exchanged.
  QuantMatrix Transposed() const;

  // A copy of `count` rows from `first`.
  QuantMatrix Rows(int64_t first, int64_t count) const;

 private:
  QuantMatrix(QuantFormat format, int64_t rows, int64_t columns, const std::byte* codes);

  QuantFormat format_;
  int64_t rows_;
  int64_t columns_;
  int64_t groups_;
  int64_t row_bytes_;
  std::vector<std::byte> storage_;  // empty in a view
  const std::byte* codes_;
  std::vector<uint16_t> scales_;
  std::vector<float> row_factors_;
};

}  // namespace bitsift
