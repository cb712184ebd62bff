// Arm's NEON with dot products, and with i8mm if the build enables that.
// Include simd.h, which says what each function does.
#pragma once

#include <arm_neon.h>

namespace bitsift::cpu::BITSIFT_ISA {

// Of 32 registers, a token takes two for floats. For integers it takes four, and two for inputs.
inline constexpr int kFloatTileTokens = 8;
inline constexpr int kIntegerTileTokens = 4;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

// Four bytes, sign-extended.
inline int16x4_t LoadBytesAsShorts(const void* from) {
  return vget_low_s16(vmovl_s8(int8x8_t(vdup_n_s32(Load<int32_t>(from)))));
}

inline Floats LoadF16(const void* from) { return vcvt_f32_f16(Load<float16x4_t>(from)); }

inline void StoreF16(Floats values, void* to) { Store(vcvt_f16_f32(values), to); }

inline Floats LoadBf16(const void* from) { return Floats(vshll_n_u16(Load<uint16x4_t>(from), 16)); }

inline Floats LoadE4m3AsF16(const void* from) {
  return vcvt_f32_f16(float16x4_t(LoadBytesAsShorts(from) << 7 & kE4m3InF16));
}

inline Floats LoadE5m2(const void* from) {
  return vcvt_f32_f16(float16x4_t(LoadBytesAsShorts(from) << 8));
}

inline Floats LoadInt8(const void* from) {
  return vcvtq_f32_s32(vmovl_s16(LoadBytesAsShorts(from)));
}

inline void StoreBytes(const Ints* values, int8_t* to) {
  for (int i = 0; i < kBlockColumns; i += 4 * kLanes, values += 4) {
    const int16x8_t low = vuzp1q_s16(Shorts(values[0]), Shorts(values[1]));
    const int16x8_t high = vuzp1q_s16(Shorts(values[2]), Shorts(values[3]));
    Store(vuzp1q_s8(int8x16_t(low), int8x16_t(high)), to + i);
  }
}

inline Ints LookUpBytes(const uint8_t* table, Ints indexes) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indexes)));
}

inline Floats LookUpFloats(const float* table, Ints indexes) {
  const Ints bytes = (indexes & 15) * 0x04040404 + 0x03020100;
  return Floats(vqtbl4q_u8(Load<uint8x16x4_t>(table), uint8x16_t(bytes)));
}

// The instruction takes its quad from a lane, so one load serves four quads.
template <int Lane>
Ints DotWithLane(Ints sums, Ints codes, int8x16_t inputs) {
#ifdef __ARM_FEATURE_MATMUL_INT8
  return vusdotq_laneq_s32(sums, uint8x16_t(codes), inputs, Lane);
#else
  return vdotq_laneq_s32(sums, int8x16_t(codes), inputs, Lane);
#endif
}

// For codes that the instruction reads as they are, which are offset by half of 2^Bits.
template <int Bits>
struct LaneDot : PlainDot {
  static constexpr int kRemovedBias = 1 << (Bits - 1);
  static Ints Start(Ints minus_bias_sums) { return minus_bias_sums >> (8 - Bits); }
  [[gnu::always_inline]] static Ints Add(Ints sums, Ints codes, const InputBlock& input, int quad) {
    const int8x16_t inputs = vld1q_s8(&input.values[quad / 4 * sizeof(Ints)]);
    switch (quad % 4) {
      case 0: return DotWithLane<0>(sums, codes, inputs);
      case 1: return DotWithLane<1>(sums, codes, inputs);
      case 2: return DotWithLane<2>(sums, codes, inputs);
      default: return DotWithLane<3>(sums, codes, inputs);
    }
  }
  static Ints Widen(Ints sums) { return sums; }
};

#ifdef __ARM_FEATURE_MATMUL_INT8

struct TopDot : LaneDot<8> {
  static constexpr bool kCodesAtTop = true;
};

template <int Bits>
using Dot = TopDot;

#else

// Both factors are signed, so the bias of a whole byte comes off first.
struct SignedDot : LaneDot<8> {
  static constexpr bool kSignedCodes = true;
  static Ints Start(Ints /*minus_bias_sums*/) { return Ints{}; }
};

template <int Bits>
using Dot = std::conditional_t<Bits == 8, SignedDot, LaneDot<Bits> >;

#endif

}  // namespace bitsift::cpu::BITSIFT_ISA
