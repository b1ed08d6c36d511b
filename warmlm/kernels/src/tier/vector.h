// The vector layer: one instruction set's header, and what is built on it for all of them.
#pragma once

#include "../rows.h"

namespace {
enum class Half : uint16_t {};
enum class Brain : uint16_t {};

// How large the weights of an integer dot product are, once they are centred on zero.
enum class CodeRange {
  narrow,  // half a group's products, each with an int8, add up within 16 bits
  medium,  // the unsigned codes have at most 7 bits
  byte,
};
}  // namespace

#include WARMLM_VECTOR_LAYER

#define WARMLM_UNROLL _Pragma("GCC unroll 16")

namespace {

using namespace warmlm;

constexpr int kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

inline int least(int a, int b) { return a < b ? a : b; }
inline int most(int a, int b) { return a > b ? a : b; }

template <class T>
inline T read(const void* p) {
  T value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

inline F32 load(const float* p) { return read<F32>(p); }
inline void store(float* p, F32 x) { __builtin_memcpy(p, &x, sizeof x); }
inline I32 splat_word(const void* p) { return I32{} + read<int32_t>(p); }
inline F32 to_floats(I32 x) { return __builtin_convertvector(x, F32); }
inline F32 abs(F32 x) { return (F32)((I32)x & 0x7fffffff); }

// Stops the compiler from loading a value again for each use. Each load that waits for memory takes
// a place in a queue, so fewer of them let the CPU read further ahead. Only AVX-512 has
// registers to spare for this, and instructions that tempt the compiler.
inline I32 in_register(I32 x) {
#ifdef __AVX512F__
  asm("" : "+v"(x));
#endif
  return x;
}

// Returns one of the `kPanelVectors` vectors at `p`. On Arm one instruction loads them all.
[[gnu::always_inline]] inline I32 panel_vector(const void* p, int vector) {
#ifdef __aarch64__
  return vld1q_s32_x4((const int32_t*)p).val[vector];
#else
  return in_register(read<I32>((const uint8_t*)p + vector * sizeof(I32)));
#endif
}

// An `fma` that leaves the sum in its register. With AVX-512's many registers, GCC otherwise moves
// sums between them, which slows a bf16 product.
inline void add_product(F32& sum, F32 a, F32 b) {
#ifdef __AVX512F__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
}

// Like `load` and `store`, for when only `count` elements may be left.
template <class T>
inline F32 load(const T* p, int count) {
  if (count >= kLanes) return load(p);
  T padded[kLanes] = {};
  __builtin_memcpy(padded, p, count * sizeof(T));
  return load(padded);
}

template <class T>
inline void store(T* p, F32 x, int count) {
  if (count >= kLanes) return store(p, x);
  T padded[kLanes];
  store(padded, x);
  __builtin_memcpy(p, padded, count * sizeof(T));
}

inline float sum_of(F32 x) {
  float sums[4];
  store_sums(sums, x, x, x, x);
  return sums[0];
}

// Combines a vector's runs of four lanes, which are of type T, into one run.
template <class T, class Vector, class Combine>
inline auto fold(Vector x, Combine combine) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T))));
  Four runs[kLanes / 4];
  __builtin_memcpy(runs, &x, sizeof x);
  WARMLM_UNROLL for (int i = 1; i < kLanes / 4; ++i) runs[0] = combine(runs[0], runs[i]);
  return runs[0];
}

inline float max_of(F32 x) {
  const auto larger = [](auto a, auto b) { return b > a ? b : a; };
  const auto four = fold<float>(x, larger);
  return larger(larger(four[0], four[1]), larger(four[2], four[3]));
}

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits of the float.
inline I32 nearest(F32 x) { return (I32)(x + splat(12582912.f)) - 0x4b400000; }

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls `body` with `count`, which is 1 to Max, as a compile-time constant.
template <int Max, class Body>
inline void with_count(int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body(Count<Max>{});
}

// Calls `body` with a value of the C++ type that stands for `type`.
template <class Body>
inline void with_type(Float type, Body body) {
  if (type == Float::f32) return body(float{});
  if (type == Float::f16) return body(Half{});
  body(Brain{});
}

}  // namespace
