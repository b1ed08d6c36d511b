// The vector layer for 64-bit Arm, with the dot product instruction (Raspberry Pi 5) or without.
#pragma once

#include <arm_neon.h>

namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
// Input rows that fit the registers at once, for each kind of weights.
constexpr int kRowsPacked4 = 4, kRowsUnpacked4 = 5, kRows8 = 5, kRowsFloat = 5;

using F32 = float32x4_t;
using I32 = int32x4_t;
using Bytes = int8x16_t;

inline F32 splat(float x) { return vdupq_n_f32(x); }
inline F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
inline F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
inline F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
inline F32 load(const Half* p) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t*)p)));
}
inline F32 load(const Brain* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16((const uint16_t*)p), 16));
}
inline void store(Half* p, F32 x) { vst1_u16((uint16_t*)p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
inline void store(int8_t* p, I32 x) {
  int16x4_t words = vmovn_s32(x);
  int8x8_t bytes = vmovn_s16(vcombine_s16(words, words));
  __builtin_memcpy(p, &bytes, kLanes);
}

// The sum of each vector's lanes, added in the same order for all four.
inline void store_sums(float* p, F32 a, F32 b, F32 c, F32 d) {
  vst1q_f32(p, vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)));
}

inline Bytes low_halves(Bytes x) { return vandq_s8(x, vdupq_n_s8(15)); }
inline Bytes high_halves(Bytes x) {
  return vreinterpretq_s8_u8(vshrq_n_u8(vreinterpretq_u8_s8(x), 4));
}

template <int Bits>
struct Dot {
  static int32_t start(int first_pairs, int second_pairs) {
    return Bits == 4 ? -8 * (first_pairs + second_pairs) : 0;
  }
  static I32 add(I32 sum, Bytes weights, Bytes inputs) {
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, weights, inputs);
#else
    int16x8_t low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(weights, inputs)));
#endif
  }
  static I32 finish(I32 sum) { return sum; }
};

}  // namespace
