// Vectors of one instruction set. The build defines BITSIFT_ISA, a namespace for it, and
// BITSIFT_LANES, and compiles this folder once for each.
//
// Code here must not leave a function outside that namespace in its object file, such as a library
// template that was not inlined: the linker might choose that copy for processors that cannot run
// it. A test checks this.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernels/cpu/kernels.h"

namespace bitsift::cpu::BITSIFT_ISA {

inline constexpr int kLanes = BITSIFT_LANES;
inline constexpr int kCacheLine = 64;

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int32_t;
using Shorts [[gnu::vector_size(4 * kLanes)]] = int16_t;

// Kernels work on two vectors side by side, so that each broadcast value is used twice.
inline constexpr int kStripVectors = 2;
inline constexpr int kStrip = kStripVectors * kLanes;
using Strip = std::array<Floats, kStripVectors>;

template <typename T = Floats>
T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void Store(T value, void* to) {
  std::memcpy(to, &value, sizeof(T));
}

inline Floats Splat(float value) { return value - Floats{}; }
inline Ints Splat(int32_t value) { return value - Ints{}; }

#if (BITSIFT_LANES == 8 && defined(__AVX2__)) || (BITSIFT_LANES == 16 && defined(__AVX512F__)) || \
    defined(__ARM_FEATURE_DOTPROD)
#define BITSIFT_TUNED_ISA 1
#else
#define BITSIFT_TUNED_ISA 0
#endif

// How far to unroll loops that decode. That makes their shifts constants, and takes long to
// compile.
inline constexpr int kDecodeUnroll = BITSIFT_TUNED_ISA ? 32 : 1;

// Pins a running integer sum to a register. Otherwise the compiler reorders the additions so that
// all the products come first, and spills them.
inline void KeepInRegister([[maybe_unused]] Ints& sums) {
#if BITSIFT_TUNED_ISA && defined(__x86_64__)
  asm("" : "+v"(sums));
#endif
}

// A core can await far more lines for its L2 cache than for its L1, so streams from memory go
// there.
// GCC sees no effect in this, and drops a call that it has not inlined.
[[gnu::always_inline]] inline void FetchToL2(const void* line) { __builtin_prefetch(line, 0, 2); }

// An E4M3 code, sign-extended, shifted left by 7 and masked, is an f16 of 1/256 of its value.
inline constexpr auto kE4m3InF16 = static_cast<int16_t>(0xBF80);
inline constexpr int kE4m3OverF16 = 256;

// Four neighbouring inputs, in every lane.
inline Ints InputQuad(const InputBlock& input, int quad) {
  return Splat(Load<int32_t>(&input.values[size_t{4} * quad]));
}

// What most kinds of Dot, which is described below, have in common.
struct PlainDot {
  static constexpr bool kCodesAtTop = false;
  static constexpr bool kSignedCodes = false;
  static constexpr int kRemovedBias = 0;
  static constexpr int kMostAdds = kBlockColumns / 4;
  static Ints Start(Ints /*minus_bias_sums*/) { return Ints{}; }
};

// Calls body.operator()<count>(), for a count from 1 to Most.
template <int Most>
void WithConstant(int count, const auto& body) {
  if constexpr (Most > 1) {
    if (count < Most) return WithConstant<Most - 1>(count, body);
  }
  body.template operator()<Most>();
}

}  // namespace bitsift::cpu::BITSIFT_ISA

// Each of these defines:
//   kFloatTileTokens, kIntegerTileTokens   the tokens whose sums stay in registers together
//   MulAdd                                 a * b + c
//   LoadF16, StoreF16, LoadBf16            a vector in a narrow type
//   LoadE4m3AsF16                          a vector of E4M3, divided by kE4m3OverF16
//   LoadE5m2, LoadInt8                     a vector of bytes, as floats
//   StoreBytes                             kBlockColumns integers, each within an int8
//   LookUpBytes, LookUpFloats              entries of a table of 16, by indexes below 16 in each
//                                          byte, or by the low four bits of each lane
//   Dot<Bits>                              for codes of at most that many bits:
//     kCodesAtTop                          whether a code is to lie in the high bits of its byte
//     kSignedCodes                         whether the byte is to have its top bit flipped
//     Start                                the first sums, given InputBlock::minus_bias_sum
//     Add                                  in each lane, four codes times a quad of an InputBlock,
//                                          onto the sums
//     kMostAdds                            how many of those the sums have room for
//     Widen                                those sums as int32
//     kRemovedBias                         what all that has subtracted from each byte
#if BITSIFT_LANES == 16
#include "kernels/cpu/isa/avx512.h"
#elif BITSIFT_LANES == 8
#include "kernels/cpu/isa/avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "kernels/cpu/isa/neon.h"
#else
#include "kernels/cpu/isa/portable.h"
#endif
