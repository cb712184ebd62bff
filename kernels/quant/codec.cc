#include "kernels/quant/codec.h"

#include <array>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

constexpr int64_t kMaxGroupSize = 1 << 20;

template <int Bits, float (*Decode)(uint32_t)>
void DecodeRun(const std::byte* codes, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = Decode(ReadCode(codes, Bits, i));
}

template <int Bits>
struct Integer {
  static constexpr int kBits = Bits;
  static constexpr float kZero = 1 << (Bits - 1);
  static float Decode(uint32_t code) { return static_cast<float>(code) - kZero; }
  static uint32_t Encode(float value) {
    return static_cast<uint32_t>(std::clamp(std::nearbyint(value), -kZero, kZero - 1) + kZero);
  }
};

template <auto ToFloat, auto FromFloat>
struct Float {
  using Code = decltype(FromFloat(0.0F));
  static constexpr int kBits = 8 * sizeof(Code);
  static float Decode(uint32_t code) { return ToFloat(static_cast<Code>(code)); }
  static uint32_t Encode(float value) { return FromFloat(value); }
};

template <typename Type>
constexpr CodecInfo Describe(Codec codec, std::string_view name, int default_group_size) {
  return {codec,
          name,
          Type::kBits,
          default_group_size,
          Type::Decode,
          Type::Encode,
          DecodeRun<Type::kBits, Type::Decode>};
}

float BitsToFloat(uint32_t bits) { return std::bit_cast<float>(bits); }
uint32_t FloatToBits(float value) { return std::bit_cast<uint32_t>(value); }

// In the order of the enumeration.
constexpr std::array kCodecs = {
    Describe<Float<BitsToFloat, FloatToBits>>(Codec::kF32, "f32", 0),
    Describe<Float<F16ToFloat, FloatToF16>>(Codec::kF16, "f16", 0),
    Describe<Float<Bf16ToFloat, FloatToBf16>>(Codec::kBf16, "bf16", 0),
    Describe<Integer<8>>(Codec::kInt8, "int8", 32),
    Describe<Integer<4>>(Codec::kInt4, "int4", 32),
    Describe<Float<E4m3ToFloat, FloatToE4m3>>(Codec::kFp8, "fp8", 128),
};

}  // namespace

std::span<const CodecInfo> AllCodecs() { return kCodecs; }

const CodecInfo& InfoOf(Codec codec) { return kCodecs[static_cast<size_t>(codec)]; }

absl::StatusOr<QuantFormat> ParseFormat(std::string_view text) {
  const std::string_view name = text.substr(0, text.find('g'));
  const auto info = std::ranges::find(kCodecs, name, &CodecInfo::name);
  if (info == kCodecs.end()) {
    std::string known;
    for (const CodecInfo& codec : kCodecs) absl::StrAppend(&known, std::string(codec.name), ", ");
    return Invalid("unknown format \"%s\": expected %sor a codec with a group size, like int4g128",
                   text, known);
  }
  QuantFormat format{info->codec, info->default_group_size};
  if (name == text) return format;
  if (!IsQuantized(format.codec)) return Invalid("%s has no groups, got \"%s\"", name, text);
  if (!absl::SimpleAtoi(std::string(text.substr(name.size() + 1)), &format.group_size) ||
      format.group_size <= 0 || format.group_size > kMaxGroupSize ||
      format.group_size % kGroupQuantum != 0) {
    return Invalid("a group size is a multiple of %d up to %d, got \"%s\"", kGroupQuantum,
                   kMaxGroupSize, text);
  }
  return format;
}

std::string FormatName(QuantFormat format) {
  const std::string name(InfoOf(format.codec).name);
  return IsQuantized(format.codec) ? absl::StrCat(name, "g", format.group_size) : name;
}

}  // namespace bitsift
