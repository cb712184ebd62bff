// Finding and decoding the scales, zero points and offsets of a PackedMatrix, for rows g and g + 8
// of a strip. Their format is looked at as the kernel runs, so it adds no kernels.
#pragma once

#include "kernels/cuda/device/decoders.cuh"

namespace bitsift::gpu {

inline constexpr int kSpanUnits = kSpanColumns / kUnitColumns;

// The group of a unit, or of its first half.
__device__ inline uint32_t GroupOfUnit(uint32_t group_reciprocal, uint32_t unit) {
  return __umulhi(4 * unit, group_reciprocal);
}

__device__ inline const std::byte* ScalePackOf(const PackedMatrix& matrix, int strip) {
  return matrix.scale_packs + strip * matrix.scale_layout.pack_bytes;
}

// The aligned words that hold two rows' parameters: the scales, the shifts, and then the span's two
// factors, or else the second f32 scale. Two rows' bytes share a word with those of two others.
struct ParamWords {
  // From a group's part of a scale pack and its span's, in global or shared memory.
  __device__ ParamWords(const QuantFormat& format, const std::byte* group, const std::byte* span,
                        int g) {
    const auto word = [g](const std::byte* numbers, int bytes) {
      return reinterpret_cast<const uint32_t*>(numbers) + g * bytes / 2;
    };
    const int scale_bytes = format.scale_bytes();
    words[0] = *word(group, scale_bytes);
    if (format.shift != Shift::kNone)
      words[1] = *word(group + kStripRows * scale_bytes, format.shift_bytes());
    if (format.scale_type == ScaleType::kF32) words[2] = word(group, scale_bytes)[1];
    if (format.scale_type == ScaleType::kTwoLevel) {
      words[2] = *word(span, 2);
      if (format.shift == Shift::kOffset) words[3] = word(span, 2)[kHalfStrip];
    }
  }

  uint32_t words[4] = {};
};

// Parameters for the tensor cores: an operand is value * scale + offset, in f16.
struct alignas(8) OperandParams {
  Pair scales;
  Pair offsets;

  __device__ void Apply(uint4& upper, uint4& lower) const {
    const auto apply = [](uint4 octet, __half2 scale, __half2 offset) -> uint4 {
      const auto two = [&](Pair values) {
        return AsPair(__hfma2(AsHalves(values), scale, offset));
      };
      return {two(octet.x), two(octet.y), two(octet.z), two(octet.w)};
    };
    upper = apply(upper, __low2half2(AsHalves(scales)), __low2half2(AsHalves(offsets)));
    lower = apply(lower, __high2half2(AsHalves(scales)), __high2half2(AsHalves(offsets)));
  }
};

// The QuantParams of two rows.
struct ParamPair {
  // `bits` is the codec's.
  __device__ ParamPair(const QuantFormat& format, int bits, int g, const ParamWords& stored) {
    const auto& words = stored.words;
    const auto two_bytes = [&](int index) -> uint16_t { return words[index] >> g % 2 * 16; };
    const auto two_levels = [&](int index) -> float2 {
      const float2 factors = Widen<__half>(words[index + 2]);
      return {factors.x * static_cast<int8_t>(two_bytes(index)),
              factors.y * static_cast<int8_t>(two_bytes(index) >> 8)};
    };
    const bool two_level = format.scale_type == ScaleType::kTwoLevel;
    scales = Widen<__half>(format.scale_type == ScaleType::kE4m3 ? Fp8Decoder::Two(two_bytes(0))
                                                                 : words[0]);
    if (format.scale_type == ScaleType::kBf16) scales = Widen<__nv_bfloat16>(words[0]);
    if (format.scale_type == ScaleType::kF32)
      scales = {__uint_as_float(words[0]), __uint_as_float(words[2])};
    if (two_level) scales = two_levels(0);
    if (format.shift == Shift::kNone) return;

    const auto middle = static_cast<float>(1 << (bits - 1));
    if (format.shift == Shift::kZeroPoint) {
      lifts = {middle - (two_bytes(1) & 0xFF), middle - (two_bytes(1) >> 8)};
    } else {
      lifts = {middle, middle};
      offsets = two_level ? two_levels(1) : Widen<__half>(words[1]);
    }
  }

  // QuantParams::Apply, bit for bit.
  __device__ float Apply(float value, bool lower) const {
    const float lifted = __fadd_rn(value, lower ? lifts.y : lifts.x);
    return __fadd_rn(__fmul_rn(lifted, lower ? scales.y : scales.x), lower ? offsets.y : offsets.x);
  }

  __device__ void Amplify(float2 gains) {
    scales = {scales.x * gains.x, scales.y * gains.y};
    offsets = {offsets.x * gains.x, offsets.y * gains.y};
  }

  __device__ OperandParams Narrow() const {
    return {
        AsPair(__float22half2_rn(scales)),
        AsPair(__floats2half2_rn(lifts.x * scales.x + offsets.x, lifts.y * scales.y + offsets.y))};
  }

  float2 scales;
  float2 lifts = {-0.0f, -0.0f};
  float2 offsets = {-0.0f, -0.0f};
};

// The parameters of a lane's octets in a unit.
template <typename Decoder>
__device__ ParamPair LaneParams(const PackedMatrix& matrix, int strip, int unit, int lane) {
  const ScaleLayout& layout = matrix.scale_layout;
  const int half = layout.half_groups() ? lane / 2 % 2 : 0;
  const int span = unit / kSpanUnits;
  const std::byte* pack = ScalePackOf(matrix, strip);
  const std::byte* group =
      pack + layout.GroupStart(GroupOfUnit(matrix.group_reciprocal, unit) + half, span);
  return {layout.format, Decoder::kBits, lane / 4,
          ParamWords(layout.format, group, pack + layout.SpanStart(span), lane / 4)};
}

}  // namespace bitsift::gpu
