// The vector layer for 64-bit Arm, plain (Raspberry Pi 4), with the dot product instruction (Pi 5),
// or with i8mm too (Graviton 3).
#pragma once

#include <arm_neon.h>

namespace {

constexpr int kLanes = 4;
constexpr int kPanelVectors = 4;
// Input rows that fit the registers at once, with quantised weights as they are stored, and floats.
constexpr int kStoredRows = 4;
constexpr int kFloatRows = 5;
// Over more tiles than this, it is quicker to unpack a panel's 4-bit codes once.
constexpr int kStoredTiles = 2;
// Bytes that a decode reads ahead.
constexpr int kPrefetchDistance = 6144;
constexpr bool kPrefetchesToL1 = false;

using F32 = float32x4_t;
using I32 = int32x4_t;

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

inline int16x4_t widen_to_words(const void* p) {
  uint32_t bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  return vget_low_s16(vmovl_s8(vcreate_s8(bytes)));
}

inline I32 widen(const int8_t* p) { return vmovl_s16(widen_to_words(p)); }

// Moves E4M3's bits to where f16 has them, which gives the values divided by 256.
inline F32 load_fp8(const uint8_t* p) {
  const int16x4_t halves = vand_s16(vshl_n_s16(widen_to_words(p), 7), vdup_n_s16(~0x4000));
  return vcvt_f32_f16(vreinterpret_f16_s16(halves));
}

// Replaces each byte, which is below 16, with that entry of the table.
inline I32 look_up(const uint8_t (&table)[16], I32 bytes) {
  return (I32)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)bytes);
}

constexpr bool kTakesSignedWeights = true;

// A sum that starts from the bits of 1.5 * 2^23 is that float plus the sum, if the sum is under
// 2^22. A subtraction then converts it, in a quarter of the time that the conversion instruction
// takes.
constexpr int32_t kSumOriginBits = 0x4b400000;

inline I32 origin() { return vdupq_n_s32(kSumOriginBits); }

// In assembly, or GCC adds the negated origin, which takes another register.
inline F32 from_origin(I32 sum) {
  F32 value;
  asm("fsub %0.4s, %1.4s, %2.4s" : "=w"(value) : "w"(sum), "w"(origin()));
  return value;
}

struct SignedDot {
#ifdef __ARM_FEATURE_MATMUL_INT8
  static constexpr int kWidenedRows = 4;  // it takes them in pairs
#else
  static constexpr int kWidenedRows = 3;
#endif
  static int32_t start(int first_pairs, int second_pairs) {
    return kSumOriginBits + first_pairs + second_pairs;
  }

  // Adds four products to each lane: of its weights, and the activations in lane `Lane` of
  // `inputs`.
  template <int Lane>
  [[gnu::always_inline]] static I32 add(I32 sum, I32 weights, I32 inputs) {
    const int8x16_t a = (int8x16_t)weights;
#ifdef __ARM_FEATURE_DOTPROD
    // In assembly, or GCC copies the sums between registers.
    asm volatile("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(a), "w"(inputs), "i"(Lane));
    return sum;
#else
    const int8x16_t b = (int8x16_t)vdupq_laneq_s32(inputs, Lane);
    const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
    return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
  }

  [[gnu::always_inline]] static I32 add(I32 sum, I32 weights, I32 inputs, int lane) {
    if (lane == 0) return add<0>(sum, weights, inputs);
    if (lane == 1) return add<1>(sum, weights, inputs);
    return lane == 2 ? add<2>(sum, weights, inputs) : add<3>(sum, weights, inputs);
  }
};

template <CodeRange>
using DotFor = SignedDot;

}  // namespace
