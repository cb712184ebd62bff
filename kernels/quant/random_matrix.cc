// QuantMatrix::Random.

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/quant/float_formats.h"
#include "kernels/quant/quant_matrix.h"
#include "kernels/random.h"

namespace bitsift {
namespace {

// Uniform in [-1, 1).
float RandomSigned(uint64_t seed, uint64_t index) { return 2 * RandomUnit(seed, index) - 1; }

// A pool of scales and shifts to draw from, as the low bytes of words. Shifts keep the weights of a
// group roughly centred.
class RandomTerms {
 public:
  RandomTerms(QuantFormat format, uint64_t seed) : format_(format) {
    const auto middle = static_cast<float>(1 << std::min(InfoOf(format.codec).bits - 1, 7));
    span_offset_ = 2 * middle * kSpanScale;
    for (size_t i = 0; i < kPool; ++i) {
      const float scale = (0.5F + RandomUnit(seed, i) / 2) * (i % 2 == 0 ? 1 : -1) * magnitude();
      const float zero = middle * (1 + RandomSigned(seed, kPool + i) / 2);
      scales_[i] = Encode(scale, kSpanScale);
      shifts_[i] = format.shift == Shift::kZeroPoint ? std::lround(zero)
                                                     : Encode(-zero * scale, span_offset_);
    }
  }

  // Of the largest scale. The wide types get one that f16 could not hold.
  float magnitude() const {
    if (format_.scale_type == ScaleType::kBf16) return 0x1p20F;
    return format_.scale_type == ScaleType::kF32 ? 0x1p-30F : 1;
  }

  void Fill(int64_t row, uint64_t seed, QuantMatrix& matrix) const {
    const auto write = [](uint32_t word, std::span<std::byte> plane, int64_t group, int bytes) {
      for (int i = 0; i < bytes; ++i)
        plane[group * bytes + i] = static_cast<std::byte>(word >> 8 * i);
    };
    for (int64_t group = 0; group < matrix.groups(); ++group) {
      const size_t drawn = RandomBits(seed, group) % kPool;
      write(scales_[drawn], matrix.mutable_scales<std::byte>(row), group, format_.scale_bytes());
      write(shifts_[drawn], matrix.mutable_shifts<std::byte>(row), group, format_.shift_bytes());
    }
    const std::span<uint16_t> factors = matrix.mutable_span_factors(row);
    for (size_t i = 0; i < factors.size(); ++i) {
      const auto [span, which] = std::div(static_cast<int>(i), format_.span_factors());
      const float variation = 1 + RandomSigned(~seed, span) / 2;
      factors[i] = FloatToF16((which == 0 ? kSpanScale : span_offset_) * variation);
    }
  }

 private:
  static constexpr size_t kPool = 256;
  static constexpr float kSpanScale = 1.0F / 127;

  uint32_t Encode(float value, float span_factor) const {
    switch (format_.scale_type) {
      case ScaleType::kF16: return FloatToF16(value);
      case ScaleType::kBf16: return FloatToBf16(value);
      case ScaleType::kF32: return std::bit_cast<uint32_t>(value);
      case ScaleType::kE4m3: return FloatToE4m3(value);
      case ScaleType::kTwoLevel: break;
    }
    return static_cast<uint32_t>(std::lround(value / span_factor));
  }

  QuantFormat format_;
  float span_offset_;
  std::array<uint32_t, kPool> scales_;
  std::array<uint32_t, kPool> shifts_;
};

}  // namespace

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
  const RandomTerms params(format, seed + 1);

  QuantMatrix matrix(format, rows, columns);
  for (int64_t row = 0; row < rows; ++row) {
    const uint64_t row_seed = RandomBits(seed + 2, row);
    const auto place = static_cast<int64_t>(row_seed % (kPlaces / 8));
    std::ranges::copy(pool.codes(0).subspan(place * codec.bits, matrix.row_bytes_),
                      matrix.mutable_codes(row).begin());
    if (!IsQuantized(format.codec)) continue;
    params.Fill(row, row_seed, matrix);
    matrix.set_row_factor(row,
                          bound / range / params.magnitude() * (1 + RandomUnit(seed + 3, row) / 2));
  }
  return matrix;
}

}  // namespace bitsift
