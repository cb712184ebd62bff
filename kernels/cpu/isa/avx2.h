// AVX2 with FMA and F16C, and with AVX-VNNI if the build enables that.
// Include simd.h, which says what each function does.
#pragma once

#include <immintrin.h>

namespace bitsift::cpu::BITSIFT_ISA {

// The most that fit in 16 registers, two accumulators each.
inline constexpr int kFloatTileTokens = 6;
inline constexpr int kIntegerTileTokens = 4;

inline Floats MulAdd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats LoadF16(const void* from) { return _mm256_cvtph_ps(Load<__m128i>(from)); }

inline void StoreF16(Floats values, void* to) {
  Store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to);
}

inline Floats LoadBf16(const void* from) {
  return Floats(Ints(_mm256_cvtepu16_epi32(Load<__m128i>(from))) << 16);
}

inline Floats LoadE4m3AsF16(const void* from) {
  const __m128i wide = _mm_cvtepi8_epi16(_mm_loadu_si64(from));
  return _mm256_cvtph_ps(_mm_slli_epi16(wide, 7) & _mm_set1_epi16(kE4m3InF16));
}

inline void StoreBytes(const Ints* values, int8_t* to) {
  const __m256i low = _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1]));
  const __m256i high = _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]));
  // Packing works within each half of a register.
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  Store(_mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order), to);
}

inline Floats LoadE5m2(const void* from) {
  return _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadu_si64(from)));
}

inline Floats LoadInt8(const void* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

inline Ints LookUpBytes(const uint8_t* table, Ints indexes) {
  return Ints(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Load<__m128i>(table)), __m256i(indexes)));
}

inline Floats LookUpFloats(const float* table, Ints indexes) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(Load(table), __m256i(indexes)),
                          _mm256_permutevar8x32_ps(Load(table + kLanes), __m256i(indexes)),
                          Floats(indexes << 28));
}

#ifdef __AVXVNNI__

inline Ints AddByteQuads(Ints sums, Ints unsigned_bytes, Ints signed_bytes) {
  return Ints(
      _mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(unsigned_bytes), __m256i(signed_bytes)));
}

#else

inline Shorts MultiplyBytePairs(Ints unsigned_bytes, Ints signed_bytes) {
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
}

inline Ints AddPairs(Shorts shorts) {
  return Ints(_mm256_madd_epi16(__m256i(shorts), _mm256_set1_epi16(1)));
}

inline Shorts MultiplySignedBytePairs(Ints weights, Ints inputs) {
  return MultiplyBytePairs(Ints(_mm256_abs_epi8(__m256i(weights))),
                           Ints(_mm256_sign_epi8(__m256i(inputs), __m256i(weights))));
}

#endif

}  // namespace bitsift::cpu::BITSIFT_ISA

#ifdef __AVXVNNI__
#include "kernels/cpu/vector/vnni_dot.h"
#else
#include "kernels/cpu/vector/paired_dots.h"
#endif
