// Included ahead of the AVX-512 kernels to build them for an AVX2 processor, so that they are
// tested on machines without AVX-512. Each intrinsic that they use is replaced by a scalar
// rendering of its definition in Intel's manual.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstdint>

namespace bitsift::cpu::emulated_avx512 {

template <typename T, int Count>
using Lanes [[gnu::vector_size(sizeof(T) * Count)]] = T;

template <typename T, int Count>
Lanes<T, Count> EachLane(const auto& value_of) {
  Lanes<T, Count> lanes{};
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): some instructions extend a byte's sign.
  for (int i = 0; i < Count; ++i) lanes[i] = value_of(i);
  return lanes;
}

[[gnu::noinline]] inline __m512 FusedMultiplyAdd(__m512 a, __m512 b, __m512 c) {
  return EachLane<float, 16>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

[[gnu::noinline]] inline __m512 HalvesToFloats(__m256i halves) {
  return EachLane<float, 16>([&](int i) { return _cvtsh_ss(Lanes<uint16_t, 16>(halves)[i]); });
}

[[gnu::noinline]] inline __m256i FloatsToNearestHalves(__m512 floats, int /*rounding*/) {
  return __m256i(EachLane<uint16_t, 16>(
      [&](int i) { return _cvtss_sh(floats[i], _MM_FROUND_TO_NEAREST_INT); }));
}

[[gnu::noinline]] inline __m512i ZeroExtendShorts(__m256i shorts) {
  return __m512i(EachLane<int32_t, 16>([&](int i) { return Lanes<uint16_t, 16>(shorts)[i]; }));
}

[[gnu::noinline]] inline __m128i SaturateToBytes(__m512i ints) {
  return __m128i(EachLane<int8_t, 16>(
      [&](int i) { return std::clamp<int32_t>(Lanes<int32_t, 16>(ints)[i], -128, 127); }));
}

[[gnu::noinline]] inline __m512i DotUnsignedBySignedBytes(__m512i sums, __m512i a, __m512i b) {
  return __m512i(EachLane<int32_t, 16>([&](int i) {
    int32_t sum = Lanes<int32_t, 16>(sums)[i];
    for (int j = 4 * i; j < 4 * i + 4; ++j)
      sum += Lanes<uint8_t, 64>(a)[j] * Lanes<int8_t, 64>(b)[j];
    return sum;
  }));
}

[[gnu::noinline]] inline __m512i SignExtendBytes(__m128i bytes) {
  return __m512i(EachLane<int32_t, 16>([&](int i) { return Lanes<int8_t, 16>(bytes)[i]; }));
}

[[gnu::noinline]] inline __m512i RepeatQuarter(__m128i quarter) {
  return __m512i(EachLane<int32_t, 16>([&](int i) { return Lanes<int32_t, 4>(quarter)[i % 4]; }));
}

[[gnu::noinline]] inline __m512i ShuffleBytesInQuarters(__m512i table, __m512i indexes) {
  return __m512i(EachLane<uint8_t, 64>([&](int i) {
    const uint8_t index = Lanes<uint8_t, 64>(indexes)[i];
    return index >= 128 ? 0 : Lanes<uint8_t, 64>(table)[i / 16 * 16 + index % 16];
  }));
}

[[gnu::noinline]] inline __m512 PermuteFloats(__m512i indexes, __m512 table) {
  return EachLane<float, 16>([&](int i) { return table[Lanes<uint32_t, 16>(indexes)[i] % 16]; });
}

}  // namespace bitsift::cpu::emulated_avx512

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps FusedMultiplyAdd
#define _mm512_cvtph_ps HalvesToFloats
#define _mm512_cvtps_ph FloatsToNearestHalves
#define _mm512_cvtepu16_epi32 ZeroExtendShorts
#define _mm512_cvtsepi32_epi8 SaturateToBytes
#define _mm512_dpbusd_epi32 DotUnsignedBySignedBytes
#define _mm512_cvtepi8_epi32 SignExtendBytes
#define _mm512_broadcast_i32x4 RepeatQuarter
#define _mm512_shuffle_epi8 ShuffleBytesInQuarters
#define _mm512_permutexvar_ps PermuteFloats
// NOLINTEND(bugprone-reserved-identifier)
