// The definition of every weight format.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

// What a code means. A signed integer is stored with half its range added, so code 8 of int4 and
// code 128 of int8 are zero. kInt4Plus4 is an 8-bit integer whose upper and lower four bits the
// back ends keep apart, so that a GEMM may read only the upper plane.
enum class Codec {
  kF32,
  kF16,
  kBf16,
  kInt8,
  kInt4,
  kFp8,  // E4M3
  kInt2,
  kInt3,
  kInt5,
  kInt6,
  kInt4Plus4,
  kNf4,
  kFp4,  // E2M1
  kFp6,  // E3M2
  kFp8E5m2,
  kFp12,  // E4M7
  kIq4,
  kBnbFp4,
  kIq2,
};

// QLoRA's NormalFloat: quantiles of a normal distribution, with an exact zero.
inline constexpr std::array<float, 16> kNf4Values = {-1.0F,
                                                     -0.6961928009986877F,
                                                     -0.5250730514526367F,
                                                     -0.39491748809814453F,
                                                     -0.28444138169288635F,
                                                     -0.18477343022823334F,
                                                     -0.09105003625154495F,
                                                     0.0F,
                                                     0.07958029955625534F,
                                                     0.16093020141124725F,
                                                     0.24611230194568634F,
                                                     0.33791524171829224F,
                                                     0.44070982933044434F,
                                                     0.5626170039176941F,
                                                     0.7229568362236023F,
                                                     1.0F};

// The table of GGUF's IQ4_NL and IQ4_XS.
inline constexpr std::array<float, 16> kIq4Values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                     1,    13,   25,  38,  53,  69,  89,  113};

// The six values of GGUF's IQ2 types, in three bits. The two spare codes are a zero, and a longer
// negative end as the integers have.
inline constexpr std::array<float, 8> kIq2Values = {-61, -43, -25, -8, 0, 8, 25, 43};

// What bitsandbytes calls FP4. It is not E2M1.
inline constexpr std::array<float, 16> kBnbFp4Values = [] {
  std::array<float, 16> values = {0, 0.0625F,  8,  12,  4,  6,  2,  3,
                                  0, -0.0625F, -8, -12, -4, -6, -2, -3};
  for (float& value : values) value /= 12;
  return values;
}();

// The codes of a table in the order of their values.
template <size_t Size>
constexpr std::array<int, Size> AscendingCodes(const std::array<float, Size>& values) {
  std::array<int, Size> codes{};
  for (int code = 0; code < int{Size}; ++code) {
    int rank = 0;
    for (int other = 0; other < int{Size}; ++other)
      rank +=
          values[other] < values[code] || (values[other] == values[code] && other < code) ? 1 : 0;
    codes[rank] = code;
  }
  return codes;
}

// Zero lies in the middle of an interval of the upper plane. At 128 it would lie between two, and
// every small weight would be read as half a step.
inline constexpr int kInt4Plus4Zero = 136;

// The upper plane of kInt4Plus4 leaves sixteen values open, and stands for the middle of them:
// kCoarseStep * (upper four bits - kCoarseZero).
inline constexpr float kCoarseStep = 16;
inline constexpr float kCoarseZero = (kInt4Plus4Zero - 7.5F) / kCoarseStep;

inline float CoarseValue(uint32_t code) {
  return kCoarseStep * (static_cast<float>(code >> 4) - kCoarseZero);
}

// Which planes of kInt4Plus4 are read. For every other codec the two are the same.
enum class Precision { kFull, kCoarse };

struct CodecInfo {
  Codec codec;
  std::string_view name;
  int bits;
  int default_group_size;  // 0 for the unquantized codecs, which have no scales
  float (*decode)(uint32_t code);
  uint32_t (*encode)(float value);  // the nearest code
  // Fill their spans from codes that are packed as in a row of a QuantMatrix.
  void (*decode_run)(const std::byte* codes, std::span<float> values);
  void (*unpack_run)(const std::byte* codes, std::span<uint32_t> unpacked);
};

std::span<const CodecInfo> AllCodecs();
const CodecInfo& InfoOf(Codec codec);
inline bool IsQuantized(Codec codec) { return InfoOf(codec).default_group_size != 0; }

// Code number `index` of those that are packed from `codes` on, little-endian.
inline uint32_t ReadCode(const std::byte* codes, int bits, size_t index) {
  const int skipped = index * bits % 8;
  uint64_t word = 0;
  std::memcpy(&word, codes + index * bits / 8, (skipped + bits + 7) / 8);
  return (word >> skipped) & ((uint64_t{1} << bits) - 1);
}

// Group sizes are multiples of this.
inline constexpr int64_t kGroupQuantum = 16;
// The largest group size. No model's rows are longer.
inline constexpr int64_t kWholeRow = 1 << 20;

// How a group's scale is stored. kTwoLevel is an int8, times an f16 that the groups of a span
// share.
enum class ScaleType { kF16, kBf16, kF32, kE4m3, kTwoLevel };

inline constexpr int64_t kSpanColumns = 256;

// What moves a group's values. With either kind, codes are read as unsigned integers.
enum class Shift {
  kNone,
  kZeroPoint,  // (code - zero) * scale, with a byte for the zero
  kOffset,     // code * scale + offset, with an offset that is stored as the scale is
};

struct QuantFormat {
  Codec codec = Codec::kF32;
  int64_t group_size = 0;  // inputs that share a scale; 0 if and only if unquantized
  ScaleType scale_type = ScaleType::kF16;
  Shift shift = Shift::kNone;

  // Of one group.
  constexpr int scale_bytes() const {
    if (group_size == 0) return 0;
    if (scale_type == ScaleType::kF32) return 4;
    return scale_type == ScaleType::kF16 || scale_type == ScaleType::kBf16 ? 2 : 1;
  }
  constexpr int shift_bytes() const {
    return shift == Shift::kNone ? 0 : shift == Shift::kZeroPoint ? 1 : scale_bytes();
  }
  // The f16 numbers of a span: none, one for its scales, or also one for its offsets.
  constexpr int span_factors() const {
    return scale_type != ScaleType::kTwoLevel ? 0 : shift == Shift::kOffset ? 2 : 1;
  }
  // Whether this is the form that bitsift's own quantizer makes.
  constexpr bool is_plain() const { return scale_type == ScaleType::kF16 && shift == Shift::kNone; }

  bool operator==(const QuantFormat&) const = default;
};

// Fails unless the parts go together: a shift needs one of int2 to int8, an offset needs f16 or
// two-level scales, and the groups of those divide a span.
absl::Status CheckFormat(QuantFormat format);

// Parses a codec's name with an optional group size: "int4", "int4g128", "int8row", "bf16".
absl::StatusOr<QuantFormat> ParseFormat(std::string_view text);

// How to read the codec for a request for these many bits. With no request, all are read.
absl::StatusOr<Precision> PrecisionFor(std::optional<int64_t> weight_bits, Codec codec);

// The name with the group size written out: "int4g32", "bf16", "int4g128_bf16_zero".
std::string FormatName(QuantFormat format);

}  // namespace bitsift
