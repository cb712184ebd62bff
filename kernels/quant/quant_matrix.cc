#include "kernels/quant/quant_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/quant/float_formats.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

int64_t GroupsOf(QuantFormat format, int64_t columns) {
  return IsQuantized(format.codec) ? CeilDiv(columns, format.group_size) : 0;
}

int64_t RowBytesOf(QuantFormat format, int64_t columns) {
  return CeilDiv(columns * InfoOf(format.codec).bits, 8);
}

// Uniform in [-1, 1).
float RandomSigned(uint64_t seed, uint64_t index) { return 2 * RandomUnit(seed, index) - 1; }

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
  scales_.resize(rows * groups_);
  if (IsQuantized(format.codec)) row_factors_.resize(rows);
}

QuantMatrix QuantMatrix::View(Codec codec, int64_t rows, int64_t columns, const std::byte* codes) {
  return {{codec, 0}, rows, columns, codes};
}

QuantMatrix QuantMatrix::Random(QuantFormat format, int64_t rows, int64_t columns, float deviation,
                                uint64_t seed) {
  // Rows are windows, at random places, on one pool of valid codes. Billions of weights then take
  // as long as a copy.
  constexpr int64_t kPlaces = 1 << 16;
  const CodecInfo& codec = InfoOf(format.codec);
  const float bound = deviation * std::sqrt(3.0F);
  const float range = IsQuantized(format.codec) ? codec.decode(codec.encode(1e30F)) : bound;
  QuantMatrix pool(format, 1, columns + kPlaces);
  for (int64_t i = 0; i < pool.columns(); ++i) {
    pool.SetCode(0, i, codec.encode(range * RandomSigned(seed, i)));
  }
  std::array<uint16_t, 256> scales;
  for (size_t i = 0; i < scales.size(); ++i) {
    const float magnitude = 0.5F + RandomUnit(seed + 1, i) / 2;
    scales[i] = FloatToF16(i % 2 == 0 ? magnitude : -magnitude);
  }

  QuantMatrix matrix(format, rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    const uint64_t row_seed = RandomBits(seed + 2, row);
    const auto place = static_cast<int64_t>(row_seed % (kPlaces / 8));
    std::ranges::copy(pool.codes(0).subspan(place * codec.bits, matrix.row_bytes_),
                      matrix.mutable_codes(row).begin());
    if (!IsQuantized(format.codec)) continue;
    for (int64_t group = 0; group < matrix.groups_; ++group) {
      matrix.mutable_scales(row)[group] = scales[RandomBits(row_seed, group) % scales.size()];
    }
    matrix.set_row_factor(row, bound / range * (1 + RandomUnit(seed + 3, row) / 2));
  }
  return matrix;
}

int64_t QuantMatrix::BytesOf(QuantFormat format, int64_t rows, int64_t columns) {
  const int64_t factor_bytes = IsQuantized(format.codec) ? 4 : 0;
  return rows * (RowBytesOf(format, columns) + 2 * GroupsOf(format, columns) + factor_bytes);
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

void QuantMatrix::DecodeRow(int64_t row, std::span<float> values, Precision precision) const {
  InfoOf(format_.codec).decode_run(codes(row).data(), values.first(columns_));
  if (precision == Precision::kCoarse && format_.codec == Codec::kInt4Plus4) {
    for (int64_t column = 0; column < columns_; ++column) {
      values[column] = CoarseValue(Code(row, column));
    }
  }
  for (int64_t group = 0; group < groups_; ++group) {
    const float scale = F16ToFloat(scales(row)[group]);
    const int64_t first = group * format_.group_size;
    for (float& value : values.subspan(first, std::min(format_.group_size, columns_ - first))) {
      value = value * scale * row_factors_[row];
    }
  }
}

QuantMatrix QuantMatrix::Transposed() const {
  QuantMatrix result(format_, columns_, rows_);
  const auto transpose = InfoOf(format_.codec).bits == 16 ? TransposeCodes<2> : TransposeCodes<4>;
  transpose(codes_, rows_, columns_, result.storage_.data());
  return result;
}

QuantMatrix QuantMatrix::Rows(int64_t first, int64_t count) const {
  QuantMatrix part(format_, count, columns_);
  std::copy_n(codes_ + first * row_bytes_, part.storage_.size(), part.storage_.begin());
  std::copy_n(scales_.begin() + first * groups_, part.scales_.size(), part.scales_.begin());
  if (groups_ > 0) std::copy_n(row_factors_.begin() + first, count, part.row_factors_.begin());
  return part;
}

}  // namespace bitsift
