// The vector layer for AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

namespace {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
// Input rows that fit the registers at once, for each kind of weights.
constexpr int kRowsPacked4 = 8, kRowsUnpacked4 = 8, kRows8 = 8, kRowsFloat = 8;

using F32 = __m512;
using I32 = int32_t __attribute__((vector_size(64)));
using Bytes = __m512i;

inline F32 splat(float x) { return _mm512_set1_ps(x); }
inline F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
inline F32 max(F32 a, F32 b) { return _mm512_max_ps(a, b); }
inline F32 min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
inline F32 load(const Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
inline F32 load(const Brain* p) {
  return (F32)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p)), 16);
}
inline void store(Half* p, F32 x) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
inline void store(int8_t* p, I32 x) {
  _mm_storeu_si128((__m128i*)p, _mm512_cvtsepi32_epi8((__m512i)x));
}

// The sum of each vector's lanes, added in the same order for all four.
inline void store_sums(float* p, F32 a, F32 b, F32 c, F32 d) {
  F32 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
  F32 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
  F32 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
  _mm_storeu_ps(p, (_mm512_extractf32x4_ps(all, 0) + _mm512_extractf32x4_ps(all, 1)) +
                       (_mm512_extractf32x4_ps(all, 2) + _mm512_extractf32x4_ps(all, 3)));
}

inline Bytes low_halves(Bytes x) { return x & _mm512_set1_epi8(15); }
inline Bytes high_halves(Bytes x) { return low_halves(_mm512_srli_epi16(x, 4)); }

// The instruction takes unsigned weights, and `start` takes their offset back out.
template <int Bits>
struct Dot {
  static int32_t start(int first_pairs, int second_pairs) {
    return -(1 << (Bits - 1)) * (first_pairs + second_pairs);
  }
  static I32 add(I32 sum, Bytes weights, Bytes inputs) {
    if constexpr (Bits == 8) weights ^= _mm512_set1_epi8(-128);
    return (I32)_mm512_dpbusd_epi32((__m512i)sum, weights, inputs);
  }
  static I32 finish(I32 sum) { return sum; }
};

}  // namespace
