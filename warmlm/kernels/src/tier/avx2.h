// The vector layer for AVX2 with FMA and F16C, with AVX-VNNI (Intel's Alder Lake and later) or
// without.
#pragma once

#include <immintrin.h>

namespace {

constexpr int kLanes = 8;
constexpr int kPanelVectors = 2;
// Input rows that fit the registers at once, with quantised weights as they are stored, and floats.
constexpr int kStoredRows = 4;
constexpr int kFloatRows = 6;
constexpr int kWordRows = 6;
// Over more tiles than this, it is quicker to unpack a panel's 4-bit codes once.
constexpr int kStoredTiles = 4;
// Bytes that a decode reads ahead. On a Zen 3, half or twice this loses 4% of the bandwidth.
constexpr int kPrefetchDistance = 1024;
constexpr bool kPrefetchesToL1 = false;

using F32 = __m256;
using I32 = int32_t __attribute__((vector_size(32)));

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

inline I32 widen(const int8_t* p) {
  return (I32)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)p));
}

// Moves E4M3's bits to where f16 has them, which gives the values divided by 256.
inline F32 load_fp8(const uint8_t* p) {
  const __m128i words = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)p));
  return _mm256_cvtph_ps(_mm_slli_epi16(words, 7) & _mm_set1_epi16(~0x4000));
}

// Replaces each byte, which is below 16, with that entry of the table.
inline I32 look_up(const uint8_t (&table)[16], I32 bytes) {
  const __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table));
  return (I32)_mm256_shuffle_epi8(tables, (__m256i)bytes);
}

// The self-test builds this with AVX-512's encoding of the instruction too, for CPUs with only
// that.
#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)

constexpr bool kTakesSignedWeights = false;

// Adds four products of an unsigned weight and a signed activation to each lane.
struct VnniDot {
  static constexpr int kWidenedRows = 6;
  static int32_t start(int first_pairs, int second_pairs) { return first_pairs + second_pairs; }
  static I32 add(I32 sum, I32 weights, I32 inputs) {
#ifdef __AVXVNNI__
    return (I32)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#else
    return (I32)_mm256_dpbusd_epi32((__m256i)sum, (__m256i)weights, (__m256i)inputs);
#endif
  }
  static I32 finish(I32 sum) { return sum; }
};

template <CodeRange>
using DotFor = VnniDot;

// Adds two products of int16 to each lane.
inline I32 add_word_products(I32 sum, I32 a, I32 b) {
#ifdef __AVXVNNI__
  return (I32)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  return (I32)_mm256_dpwssd_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#endif
}

}  // namespace

#else

constexpr int kByteDotRows = 4;
constexpr int kNarrowDotRows = 4;  // six spill their sums, which costs a Zen 3 a fifth of its speed

// Multiplies unsigned bytes by signed ones, and adds neighbours into 16-bit words.
inline I32 multiply_bytes(I32 a, I32 b) {
  return (I32)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}
inline I32 multiply_words(I32 a, I32 b) { return (I32)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
inline I32 add_words(I32 x) { return (I32)_mm256_madd_epi16((__m256i)x, _mm256_set1_epi16(1)); }
inline I32 magnitudes(I32 bytes) { return (I32)_mm256_abs_epi8((__m256i)bytes); }
inline I32 with_signs_of(I32 signs, I32 bytes) {
  return (I32)_mm256_sign_epi8((__m256i)bytes, (__m256i)signs);
}

}  // namespace

#include "byte_dot.h"

#endif
