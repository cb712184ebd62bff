// AVX2 with FMA and F16C. Include simd.h, which says what each function does.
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

// A block's sums stay in 16 bits: 16 products of at most 15 * 127 each.
struct NibbleDot {
  static Ints Add(Ints sums, Ints codes, Ints inputs) {
    return Ints(Shorts(sums) + Shorts(_mm256_maddubs_epi16(__m256i(codes), __m256i(inputs))));
  }
  static Ints Finish(Ints sums, int32_t input_sum) {
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))) - (Splat(input_sum) << 3);
  }
};

// Two products of 255 * 127 would saturate, so the bias comes off first, and the weight's sign
// moves to the input.
struct ByteDot {
  static Ints Add(Ints sums, Ints codes, Ints inputs) {
    const __m256i weights = __m256i(codes) ^ _mm256_set1_epi8(-128);
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(__m256i(inputs), weights));
    return sums + Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
  static Ints Finish(Ints sums, int32_t /*input_sum*/) { return sums; }
};

}  // namespace bitsift::cpu::BITSIFT_ISA
