// The definition of every weight format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace bitsift {

// What a code means. A signed integer is stored with half its range added, so code 8 of int4 and
// code 128 of int8 are zero. kFp8 is E4M3.
enum class Codec { kF32, kF16, kBf16, kInt8, kInt4, kFp8 };

struct CodecInfo {
  Codec codec;
  std::string_view name;
  int bits;
  int default_group_size;  // 0 for the unquantized codecs, which have no scales
  float (*decode)(uint32_t code);
  uint32_t (*encode)(float value);  // the nearest code
  // Fills `values` from codes that are packed as in a row of a QuantMatrix.
  void (*decode_run)(const std::byte* codes, std::span<float> values);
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

// Group sizes are multiples of this, so that no kernel's unit of work spans two scales.
inline constexpr int64_t kGroupQuantum = 32;

struct QuantFormat {
  Codec codec = Codec::kF32;
  int64_t group_size = 0;  // inputs that share a scale; 0 if and only if unquantized

  bool operator==(const QuantFormat&) const = default;
};

// Parses a codec's name with an optional group size: "int4", "int4g128", "bf16".
absl::StatusOr<QuantFormat> ParseFormat(std::string_view text);

// The name with the group size written out: "int4g32", "bf16".
std::string FormatName(QuantFormat format);

}  // namespace bitsift
