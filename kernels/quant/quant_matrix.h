#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/quant/codec.h"
#include "kernels/quant/quant_params.h"

namespace bitsift {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t multiple) { return CeilDiv(a, multiple) * multiple; }

// How a matrix's columns meet its inputs: column c multiplies scales[c] * input[order[c]]. Either
// may be empty, for no change.
struct InputMap {
  std::vector<int32_t> order;  // a permutation
  std::vector<float> scales;

  bool empty() const { return order.empty() && scales.empty(); }
  int64_t InputOf(int64_t column) const { return order.empty() ? column : order[column]; }
  float ScaleOf(int64_t column) const { return scales.empty() ? 1 : scales[column]; }
  bool operator==(const InputMap&) const = default;
};

// A weight matrix with a row for each output, in the one form that every back end loads:
//
//   weight[r][c] = params[r][c / group_size].Apply(decode(code[r][c])) * row_factor[r]
//
// Codes are little-endian and fill each byte from its low bit; every row starts on a byte. A
// group's params are a signed scale and perhaps a zero point or an offset, stored as the format
// says; the last group of a row may be short. Unquantized codecs have no scales, row factors or
// input map.
class QuantMatrix {
 public:
  // A matrix that owns its storage. Row factors are 1, and all other bits zero.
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
  bool is_view() const { return codes_ != storage_.data(); }
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  int64_t groups() const { return groups_; }  // in each row
  int64_t spans() const { return CeilDiv(columns_, kSpanColumns); }
  int64_t row_bytes() const { return row_bytes_; }
  int64_t bytes() const { return BytesOf(format_, rows_, columns_); }

  std::span<const std::byte> codes(int64_t row) const {
    return {codes_ + row * row_bytes_, static_cast<size_t>(row_bytes_)};
  }
  // T is what the format stores for each group (uint16_t for the bits of f16 and bf16, float,
  // uint8_t for E4M3 and zero points, int8_t for two levels), or std::byte.
  template <typename T = uint16_t>
  std::span<const T> scales(int64_t row) const {
    return scales_.Row<const T>(row);
  }
  template <typename T>
  std::span<const T> shifts(int64_t row) const {
    return shifts_.Row<const T>(row);
  }
  // [spans()][QuantFormat::span_factors()], in f16.
  std::span<const uint16_t> span_factors(int64_t row) const {
    return span_factors_.Row<const uint16_t>(row);
  }
  float row_factor(int64_t row) const { return row_factors_.empty() ? 1 : row_factors_[row]; }
  const InputMap& input_map() const { return input_map_; }

  // For a matrix that owns its storage. Different rows may be written from different threads.
  std::span<std::byte> mutable_codes(int64_t row) {
    return std::span(storage_).subspan(row * row_bytes_, row_bytes_);
  }
  template <typename T = uint16_t>
  std::span<T> mutable_scales(int64_t row) {
    return scales_.Row<T>(row);
  }
  template <typename T>
  std::span<T> mutable_shifts(int64_t row) {
    return shifts_.Row<T>(row);
  }
  std::span<uint16_t> mutable_span_factors(int64_t row) { return span_factors_.Row<uint16_t>(row); }
  void set_row_factor(int64_t row, float factor) { row_factors_[row] = factor; }
  void set_input_map(InputMap map) { input_map_ = std::move(map); }
  void SetCode(int64_t row, int64_t column, uint32_t code);
  // All the codes of a row at once, for codecs of up to eight bits. Higher bits must be zero.
  void SetCodes(int64_t row, std::span<const uint8_t> codes);

  uint32_t Code(int64_t row, int64_t column) const;
  QuantParams Params(int64_t row, int64_t group) const;

  // Writes the weight of each input, through the input map, to `values`, which holds columns().
  void DecodeRow(int64_t row, std::span<float> values,
                 Precision precision = Precision::kFull) const;

  // A copy of an unquantized matrix, with rows and columns exchanged.
  QuantMatrix Transposed() const;

  // A copy of `count` rows from `first`.
  QuantMatrix Rows(int64_t first, int64_t count) const;

  // A copy of these rows, in this order.
  QuantMatrix Rows(std::span<const int64_t> rows) const;

  // Overwrites a row with one of a matrix that has the same format, columns and input map.
  void CopyRow(int64_t row, const QuantMatrix& source, int64_t source_row);

 private:
  // The same number of bytes for each row.
  class Plane {
   public:
    Plane() = default;
    Plane(int64_t rows, int64_t row_bytes)
        : bytes_(std::make_unique<std::byte[]>(rows * row_bytes)), row_bytes_(row_bytes) {}

    template <typename T>
    std::span<T> Row(int64_t row) const {
      return {reinterpret_cast<T*>(bytes_.get() + row * row_bytes_), row_bytes_ / sizeof(T)};
    }

   private:
    std::unique_ptr<std::byte[]> bytes_;
    int64_t row_bytes_ = 0;
  };

  QuantMatrix(QuantFormat format, int64_t rows, int64_t columns, const std::byte* codes);

  QuantFormat format_;
  int64_t rows_;
  int64_t columns_;
  int64_t groups_;
  int64_t row_bytes_;
  std::vector<std::byte> storage_;  // empty in a view
  const std::byte* codes_;
  Plane scales_;
  Plane shifts_;
  Plane span_factors_;
  std::vector<float> row_factors_;
  InputMap input_map_;
};

}  // namespace bitsift
