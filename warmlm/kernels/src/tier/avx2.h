// The vector layer for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
// Input rows that fit the registers at once, for each kind of weights.
constexpr int kRowsPacked4 = 4, kRowsUnpacked4 = 6, kRows8 = 4, kRowsFloat = 6;

using F32 = __m256;
using I32 = int32_t __attribute__((vector_size(32)));
using Bytes = __m256i;

inline F32 splat(float x) { return _mm256_set1_ps(x); }
inline F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
inline F32 load(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
inline F32 load(const Brain* p) {
  return (F32)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p)), 16);
}
inline void store(Half* p, F32 x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void store(int8_t* p, I32 x) {
  __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
  _mm_storel_epi64((__m128i*)p, _mm_packs_epi16(words, words));
}

// The sum of each vector's lanes, added in the same order for all four.
inline void store_sums(float* p, F32 a, F32 b, F32 c, F32 d) {
  F32 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  F32 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  F32 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  _mm_storeu_ps(p, _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1));
}

inline Bytes low_halves(Bytes x) { return x & _mm256_set1_epi8(15); }
inline Bytes high_halves(Bytes x) { return low_halves(_mm256_srli_epi16(x, 4)); }

// Stops the compiler from reordering a chain of integer adds into a tree that spills.
inline I32 pinned(__m256i x) {
  asm volatile("" : "+x"(x));
  return (I32)x;
}

template <int Bits>
struct Dot;

// Sums stay in 16-bit lanes for a whole group, which halves the multiplies. They may wrap on the
// way, but each ends as 32 products of a centred code and an activation: at most 32 * 8 * 127.
template <>
struct Dot<4> {
  static int32_t start(int first_pairs, int second_pairs) {
    return int32_t(uint16_t(-8 * first_pairs) | uint32_t(uint16_t(-8 * second_pairs)) << 16);
  }
  static I32 add(I32 sum, Bytes weights, Bytes inputs) {
    return pinned(_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(weights, inputs)));
  }
  static I32 finish(I32 sum) { return (I32)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)); }
};

// The multiply wants one side unsigned, so the weight's sign moves to the activation.
template <>
struct Dot<8> {
  static int32_t start(int, int) { return 0; }
  static I32 add(I32 sum, Bytes weights, Bytes inputs) {
    Bytes pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
    return pinned(_mm256_add_epi32((__m256i)sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
  static I32 finish(I32 sum) { return sum; }
};

}  // namespace
