// The decoders that GEMM kernels are compiled for, and which of them a GEMM takes.
#pragma once

#include <utility>

#include "kernels/cuda/device/tiles.cuh"
#include "kernels/cuda/linear/gemm.h"
#include "kernels/cuda/weights/common_formats.h"

namespace bitsift::gpu {

// A codec's decoder, for one of kCommonFormats.
template <typename Codes, int GroupSize, ScaleType Scales, Shift Shifts>
struct Stored : Codes {
  static constexpr QuantFormat Format() {
    return {.group_size = GroupSize, .scale_type = Scales, .shift = Shifts};
  }
};

// With this decoder, scaled weights are then rounded to an 8-bit type, under PackedMatrix::gains.
// So the tensor cores sum whole rows, and groups cost them nothing.
template <typename Codes, GemmType Type>
struct InBytes : Codes {};

template <typename Decoder>
constexpr bool kKnowsFormat = requires { Decoder::Format(); };
template <typename Decoder>
constexpr bool kIsCommon = kKnowsFormat<Decoder> || !Decoder::kScaled;

template <typename Decoder>
constexpr GemmType kGemmTypeOf = GemmType::k16Bit;
template <typename Decoder, GemmType Type>
constexpr GemmType kGemmTypeOf<InBytes<Decoder, Type>> = Type;

template <typename Decoder>
constexpr bool kInBytes = kGemmTypeOf<Decoder> != GemmType::k16Bit;
template <typename Decoder>
using SumOf = std::conditional_t<kGemmTypeOf<Decoder> == GemmType::kInt8, int, float>;

// The layout of a GEMM's scale packs, with constants for all that its decoder knows.
template <typename Decoder>
constexpr ScaleLayout LayoutFor(ScaleLayout layout) {
  if constexpr (kKnowsFormat<Decoder>) {
    layout.format = Decoder::Format();
    layout.group_bytes = kStripRows * (layout.format.scale_bytes() + layout.format.shift_bytes());
    layout.span_bytes = kStripRows * 2 * layout.format.span_factors();
  }
  return layout;
}

// The unit of the build that has a decoder's kernels. These four take about equally long.
template <typename Decoder>
constexpr int kBuildUnitOf = Decoder::kBits == 4   ? (kKnowsFormat<Decoder> ? 0 : 1)
                             : Decoder::kBits == 8 ? 2
                                                   : 3;

template <typename Decoder>
constexpr bool Decodes(Codec codec) {
  bool found = false;
  for (const Precision precision : {Precision::kFull, Precision::kCoarse}) {
    WithDecoder(codec, precision,
                [&]<typename Other>(Other) { found = found || std::is_same_v<Decoder, Other>; });
  }
  return found;
}

// Calls `visit` with the codec's decoder, as Stored if the format is one of those from `Index` on.
template <typename Codes, size_t Index = 0, typename Visitor>
void WithStored(QuantFormat format, Visitor visit) {
  if constexpr (Index == kCommonFormats.size()) {
    visit(Codes());
  } else {
    constexpr QuantFormat kFormat = kCommonFormats[Index];
    if constexpr (Decodes<Codes>(kFormat.codec)) {
      if (KernelFormat(format) == kFormat)
        return visit(Stored<Codes, kFormat.group_size, kFormat.scale_type, kFormat.shift>());
    }
    WithStored<Codes, Index + 1>(format, visit);
  }
}

template <typename Visitor>
void With16BitDecoder(const Gemm& gemm, Visitor visit) {
  WithDecoder(gemm.format.codec, gemm.precision,
              [&]<typename Codes>(Codes) { WithStored<Codes>(gemm.format, visit); });
}

template <typename Visitor>
void WithByteDecoder(const Gemm& gemm, Visitor visit) {
  const auto in_bytes = [&]<typename Codes>(Codes) {
    if (gemm.choice.type == GemmType::kInt8) return visit(InBytes<Codes, GemmType::kInt8>());
    visit(InBytes<Codes, GemmType::kFp8>());
  };
  if (gemm.format.codec == Codec::kInt4) return in_bytes(Int4Decoder());
  if (gemm.format.codec == Codec::kInt8) return in_bytes(Int8Decoder());
  in_bytes(Fp8Decoder());
}

template <typename Visitor>
void WithGemmDecoder(const Gemm& gemm, Visitor visit) {
  if (gemm.choice.type == GemmType::k16Bit) return With16BitDecoder(gemm, visit);
  WithByteDecoder(gemm, visit);
}

// Four f16 values, within the range of the type, as its bytes.
template <GemmType Type>
__device__ uint32_t ToBytes(Pair first, Pair second) {
  if constexpr (Type == GemmType::kFp8) {
    const auto two = [](Pair pair) -> uint32_t {
      return __nv_cvt_halfraw2_to_fp8x2(AsHalves(pair), __NV_SATFINITE, __NV_E4M3);
    };
    return two(first) | two(second) << 16;
  } else {
    // Adding 1536 rounds to an integer, and leaves its two's complement in the low byte.
    constexpr Pair kMinus1536s = 0xE600E600;
    return __byte_perm(Subtract(first, kMinus1536s), Subtract(second, kMinus1536s), 0x6420);
  }
}

// The first operand of an 8-bit matrix instruction, from the octets of rows g and g + 8.
template <GemmType Type>
__device__ uint4 ByteOperand(uint4 upper, uint4 lower) {
  return {ToBytes<Type>(upper.x, upper.y), ToBytes<Type>(lower.x, lower.y),
          ToBytes<Type>(upper.z, upper.w), ToBytes<Type>(lower.z, lower.w)};
}

}  // namespace bitsift::gpu
