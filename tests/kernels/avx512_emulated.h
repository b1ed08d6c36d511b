// The AVX-512 vector layer over SIMDe's portable intrinsics, for a CPU that has only AVX2.
#pragma once

#include <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// Debian's SIMDe lacks these. Each is two of its AVX2 form.
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps_ph(x)
#define _mm512_cvtepu16_epi32 emulated_cvtepu16_epi32
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32

template <class Whole, class Part>
inline Whole joined(Part low, Part high) {
  const Part parts[2] = {low, high};
  Whole whole;
  __builtin_memcpy(&whole, parts, sizeof whole);
  return whole;
}

inline __m512 emulated_cvtph_ps(__m256i x) {
  return joined<__m512>(_mm256_cvtph_ps(_mm256_castsi256_si128(x)),
                        _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)));
}

inline __m256i emulated_cvtps_ph(__m512 x) {
  __m256 halves[2];
  __builtin_memcpy(halves, &x, sizeof x);
  return joined<__m256i>(_mm256_cvtps_ph(halves[0], 0), _mm256_cvtps_ph(halves[1], 0));
}

inline __m512i emulated_cvtepu16_epi32(__m256i x) {
  return joined<__m512i>(_mm256_cvtepu16_epi32(_mm256_castsi256_si128(x)),
                         _mm256_cvtepu16_epi32(_mm256_extracti128_si256(x, 1)));
}

inline __m512i emulated_cvtepi8_epi32(__m128i x) {
  return joined<__m512i>(_mm256_cvtepi8_epi32(x), _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)));
}

#define _mm512_maskz_loadu_epi8 emulated_maskz_loadu_epi8

inline __m512i emulated_maskz_loadu_epi8(uint64_t mask, const void* p) {
  __m512i x = {};
  for (int i = 0; i < 64; ++i) ((uint8_t*)&x)[i] = mask >> i & 1 ? ((const uint8_t*)p)[i] : 0;
  return x;
}

#include "tier/avx512.h"

namespace {

// The instruction adds the product of the upper halves first.
inline F32 add_pairs(F32 sum, Pairs a, Pairs b) {
  sum += (F32)(a & -65536) * (F32)(b & -65536);
  return sum + (F32)(a << 16) * (F32)(b << 16);
}

inline Pairs to_pairs(F32 first, F32 second) {
  uint16_t rounded[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) {
    const uint32_t bits = ((I32)(i < kLanes ? first : second))[i % kLanes];
    rounded[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to the nearest, and a tie to even
  }
  Pairs pairs;
  __builtin_memcpy(&pairs, rounded, sizeof pairs);
  return pairs;
}

}  // namespace
