// The vector layer for AVX-512, with VNNI or, for Skylake, without.
#pragma once

#include <immintrin.h>

namespace {

constexpr int kLanes = 16;
constexpr int kPanelVectors = 2;
// Input rows that fit the registers at once, with quantised weights as they are stored, and floats.
constexpr int kStoredRows = 8;
constexpr int kFloatRows = 8;
constexpr int kWordRows = 8;
// Over more tiles than this, it is quicker to unpack a panel's 4-bit codes once.
constexpr int kStoredTiles = 8;
// Bytes that a decode reads ahead. On a Zen 4, a third of this loses a quarter of the bandwidth.
constexpr int kPrefetchDistance = 6144;
// Against prefetching to L2, this takes a tenth off a pass of 8 rows on a Zen 5, and adds 8% to the
// bandwidth of a decode on Skylake.
constexpr bool kPrefetchesToL1 = true;

using F32 = __m512;
using I32 = int32_t __attribute__((vector_size(64)));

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

inline I32 widen(const int8_t* p) {
  return (I32)_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i*)p));
}

// Moves E4M3's bits to where f16 has them, which gives the values divided by 256.
inline F32 load_fp8(const uint8_t* p) {
  const __m256i words = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i*)p));
  return _mm512_cvtph_ps(_mm256_slli_epi16(words, 7) & _mm256_set1_epi16(~0x4000));
}

// Replaces each byte, which is below 16, with that entry of the table.
inline I32 look_up(const uint8_t (&table)[16], I32 bytes) {
  const __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table));
  return (I32)_mm512_shuffle_epi8(tables, (__m512i)bytes);
}

// These two need AVX-512 BF16. They are in assembly so that the rest of this tier does not.
#define WARMLM_HAS_BF16_PAIRS
using Pairs = I32;  // each lane has two bf16

#ifdef __AVX512BW__
inline F32 add_pairs(F32 sum, Pairs a, Pairs b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// Rounds 32 consecutive numbers.
inline Pairs to_pairs(F32 first, F32 second) {
  Pairs pairs;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
  return pairs;
}
#endif

#ifndef WARMLM_WITHOUT_VNNI

constexpr bool kTakesSignedWeights = false;

// Adds four products of an unsigned weight and a signed activation to each lane.
struct VnniDot {
  static constexpr int kWidenedRows = 8;
  static int32_t start(int first_pairs, int second_pairs) { return first_pairs + second_pairs; }
  static I32 add(I32 sum, I32 weights, I32 inputs) {
    return (I32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)inputs);
  }
  static I32 finish(I32 sum) { return sum; }
};

template <CodeRange>
using DotFor = VnniDot;

// Adds two products of int16 to each lane.
inline I32 add_word_products(I32 sum, I32 a, I32 b) {
  return (I32)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

}  // namespace

#else

constexpr int kByteDotRows = 6;
constexpr int kNarrowDotRows = 8;

// Multiplies unsigned bytes by signed ones, and adds neighbours into 16-bit words.
inline I32 multiply_bytes(I32 a, I32 b) {
  return (I32)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}
inline I32 multiply_words(I32 a, I32 b) { return (I32)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
inline I32 add_words(I32 x) { return (I32)_mm512_madd_epi16((__m512i)x, _mm512_set1_epi16(1)); }
inline I32 magnitudes(I32 bytes) { return (I32)_mm512_abs_epi8((__m512i)bytes); }
inline I32 with_signs_of(I32 signs, I32 bytes) {
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)signs);
  return (I32)_mm512_mask_sub_epi8((__m512i)bytes, negative, __m512i{}, (__m512i)bytes);
}

}  // namespace

#include "byte_dot.h"

#endif
