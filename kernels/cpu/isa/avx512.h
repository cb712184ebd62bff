// AVX-512, with VNNI unless the build defines BITSIFT_NO_VNNI.
// Include simd.h, which says what each function does.
#pragma once

#include <immintrin.h>

namespace bitsift::cpu::BITSIFT_ISA {

// Of 32 registers, a token takes two for floats and four for integers.
inline constexpr int kFloatTileTokens = 8;
inline constexpr int kIntegerTileTokens = 6;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats LoadF16(const void* from) { return _mm512_cvtph_ps(Load<__m256i>(from)); }

inline void StoreF16(Floats values, void* to) {
  Store(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
}

inline Floats LoadBf16(const void* from) {
  return Floats(Ints(_mm512_cvtepu16_epi32(Load<__m256i>(from))) << 16);
}

inline Floats LoadE4m3AsF16(const void* from) {
  const __m256i wide = _mm256_cvtepi8_epi16(Load<__m128i>(from));
  return _mm512_cvtph_ps(_mm256_slli_epi16(wide, 7) & _mm256_set1_epi16(kE4m3InF16));
}

inline void StoreBytes(const Ints* values, int8_t* to) {
  Store(_mm512_cvtsepi32_epi8(__m512i(values[0])), to);
  Store(_mm512_cvtsepi32_epi8(__m512i(values[1])), to + kLanes);
}

inline Floats LoadE5m2(const void* from) {
  return _mm512_cvtph_ps(_mm256_slli_epi16(_mm256_cvtepu8_epi16(Load<__m128i>(from)), 8));
}

inline Floats LoadInt8(const void* from) {
  return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(Load<__m128i>(from))), Floats);
}

inline Ints LookUpBytes(const uint8_t* table, Ints indexes) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(Load<__m128i>(table)), __m512i(indexes)));
}

inline Floats LookUpFloats(const float* table, Ints indexes) {
  return _mm512_permutexvar_ps(__m512i(indexes), Load(table));
}

#ifdef BITSIFT_NO_VNNI

inline Shorts MultiplyBytePairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
}

inline Ints AddPairs(Shorts shorts) {
  return Ints(_mm512_madd_epi16(__m512i(shorts), _mm512_set1_epi16(1)));
}

inline Shorts MultiplySignedBytePairs(Ints weights, Ints inputs) {
  const __mmask64 negative = _mm512_movepi8_mask(__m512i(weights));
  return MultiplyBytePairs(
      Ints(_mm512_abs_epi8(__m512i(weights))),
      Ints(_mm512_mask_sub_epi8(__m512i(inputs), negative, __m512i{}, __m512i(inputs))));
}

#else

inline Ints AddByteQuads(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}

#endif

}  // namespace bitsift::cpu::BITSIFT_ISA

#ifdef BITSIFT_NO_VNNI
#include "kernels/cpu/vector/paired_dots.h"
#else
#include "kernels/cpu/vector/vnni_dot.h"
#endif
