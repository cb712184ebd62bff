#include "kernels/quant/codec.h"

#include <array>
#include <bit>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "kernels/quant/float_formats.h"

namespace bitsift {
namespace {

template <int Bits, float (*Decode)(uint32_t)>
void DecodeRun(const std::byte* codes, std::span<float> values) {
  for (size_t i = 0; i < values.size(); ++i) values[i] = Decode(ReadCode(codes, Bits, i));
}

template <int Bits>
void UnpackRun(const std::byte* codes, std::span<uint32_t> unpacked) {
  size_t i = 0;
  // Eight codes fill a whole number of bytes, and a copy of a constant size is one move.
  if constexpr (Bits <= 8) {
    for (; i + 8 <= unpacked.size(); i += 8) {
      uint64_t eight = 0;
      std::memcpy(&eight, codes + i / 8 * Bits, Bits);
#pragma GCC unroll 8
      for (int j = 0; j < 8; ++j) unpacked[i + j] = eight >> j * Bits & ((1 << Bits) - 1);
    }
  }
  for (; i < unpacked.size(); ++i) unpacked[i] = ReadCode(codes, Bits, i);
}

template <int Bits, int Zero = 1 << (Bits - 1)>
struct Integer {
  static constexpr int kBits = Bits;
  static constexpr float kZero = Zero;
  static float Decode(uint32_t code) { return static_cast<float>(code) - kZero; }
  static uint32_t Encode(float value) {
    return static_cast<uint32_t>(
        std::clamp(std::nearbyint(value), -kZero, (1 << Bits) - 1 - kZero) + kZero);
  }
};

template <auto ToFloat, auto FromFloat>
struct Float {
  using Code = decltype(FromFloat(0.0F));
  static constexpr int kBits = 8 * sizeof(Code);
  static float Decode(uint32_t code) { return ToFloat(static_cast<Code>(code)); }
  static uint32_t Encode(float value) { return FromFloat(value); }
};

// Every code is a number.
template <int ExponentBits, int MantissaBits>
struct FiniteFloat {
  using Type = Minifloat<ExponentBits, MantissaBits>;
  static constexpr int kBits = 1 + ExponentBits + MantissaBits;
  static float Decode(uint32_t code) { return Type::Decode(code); }
  static uint32_t Encode(float value) { return Type::Encode(value, Type::kSign - 1); }
};

template <const auto& Values>
struct Table {
  static constexpr int kBits = std::countr_zero(Values.size());
  static float Decode(uint32_t code) { return Values[code]; }
  static uint32_t Encode(float value) {
    static constexpr std::array kAscending = AscendingCodes(Values);
    size_t rank = 0;
    while (rank + 1 < Values.size() &&
           value > (Values[kAscending[rank]] + Values[kAscending[rank + 1]]) / 2)
      ++rank;
    return kAscending[rank];
  }
};

template <typename Type>
constexpr CodecInfo Describe(Codec codec, std::string_view name, int default_group_size) {
  return {codec,
          name,
          Type::kBits,
          default_group_size,
          Type::Decode,
          Type::Encode,
          DecodeRun<Type::kBits, Type::Decode>,
          UnpackRun<Type::kBits>};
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
    Describe<Integer<2>>(Codec::kInt2, "int2", 16),
    Describe<Integer<3>>(Codec::kInt3, "int3", 32),
    Describe<Integer<5>>(Codec::kInt5, "int5", 32),
    Describe<Integer<6>>(Codec::kInt6, "int6", 32),
    Describe<Integer<8, kInt4Plus4Zero>>(Codec::kInt4Plus4, "int4+4", 32),
    Describe<Table<kNf4Values>>(Codec::kNf4, "nf4", 32),
    Describe<FiniteFloat<2, 1>>(Codec::kFp4, "fp4", 32),
    Describe<FiniteFloat<3, 2>>(Codec::kFp6, "fp6", 128),
    Describe<Float<E5m2ToFloat, FloatToE5m2>>(Codec::kFp8E5m2, "fp8e5m2", 128),
    Describe<FiniteFloat<4, 7>>(Codec::kFp12, "fp12", 128),
    Describe<Table<kIq4Values>>(Codec::kIq4, "iq4", 32),
    Describe<Table<kBnbFp4Values>>(Codec::kBnbFp4, "bnbfp4", 64),
    Describe<Table<kIq2Values>>(Codec::kIq2, "iq2", 32),
};

}  // namespace

std::span<const CodecInfo> AllCodecs() { return kCodecs; }

const CodecInfo& InfoOf(Codec codec) { return kCodecs[static_cast<size_t>(codec)]; }

absl::StatusOr<QuantFormat> ParseFormat(std::string_view text) {
  const std::string_view name = text.substr(0, text.find_first_of("gr"));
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
  const std::string group(text.substr(name.size()));
  if (group == "row") return QuantFormat{format.codec, kWholeRow};
  if (group[0] != 'g' || !absl::SimpleAtoi(group.substr(1), &format.group_size) ||
      format.group_size <= 0 || format.group_size > kWholeRow ||
      format.group_size % kGroupQuantum != 0) {
    return Invalid("a group size is a multiple of %d up to %d, or \"row\", got \"%s\"",
                   kGroupQuantum, kWholeRow, text);
  }
  return format;
}

absl::StatusOr<Precision> PrecisionFor(std::optional<int64_t> weight_bits, Codec codec) {
  const CodecInfo& info = InfoOf(codec);
  if (weight_bits.value_or(info.bits) == info.bits) return Precision::kFull;
  if (codec != Codec::kInt4Plus4) {
    return Invalid(
        "weight_bits must be %d for a model in %s, but is %d: only int4+4 gives a choice",
        info.bits, info.name, *weight_bits);
  }
  if (weight_bits != 4) return Invalid("weight_bits must be 4 or 8, but is %d", *weight_bits);
  return Precision::kCoarse;
}

absl::Status CheckFormat(QuantFormat format) {
  constexpr std::array kIntegers = {Codec::kInt2, Codec::kInt3, Codec::kInt4,
                                    Codec::kInt5, Codec::kInt6, Codec::kInt8};
  const auto refuse = [&](std::string_view reason) {
    return Invalid("%s is no format: %s", FormatName(format), reason);
  };
  if (!IsQuantized(format.codec)) {
    return format == QuantFormat{format.codec} ? absl::OkStatus() : refuse("it has no scales");
  }
  if (format.group_size <= 0 || format.group_size > kWholeRow ||
      format.group_size % kGroupQuantum != 0) {
    return refuse(absl::StrFormat("a group's size is a multiple of %d", kGroupQuantum));
  }
  if (format.shift != Shift::kNone && std::ranges::count(kIntegers, format.codec) == 0) {
    return refuse("only integers have zero points and offsets");
  }
  const bool two_level = format.scale_type == ScaleType::kTwoLevel;
  if (format.shift == Shift::kOffset && format.scale_type != ScaleType::kF16 && !two_level) {
    return refuse("offsets need f16 or two-level scales");
  }
  if (two_level && kSpanColumns % format.group_size != 0) {
    return refuse(absl::StrFormat("its groups must divide %d", kSpanColumns));
  }
  return absl::OkStatus();
}

std::string FormatName(QuantFormat format) {
  constexpr std::array kScaleNames = {"", "_bf16", "_f32", "_e4m3", "_two_level"};
  constexpr std::array kShiftNames = {"", "_zero", "_offset"};
  std::string name(InfoOf(format.codec).name);
  if (format.group_size == kWholeRow) {
    name += "row";
  } else if (format.group_size != 0) {
    absl::StrAppend(&name, "g", format.group_size);
  }
  return absl::StrCat(name, kScaleNames[static_cast<size_t>(format.scale_type)],
                      kShiftNames[static_cast<size_t>(format.shift)]);
}

}  // namespace bitsift
