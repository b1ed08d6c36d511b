// Keys and values at 4, 5 or 8 bits.
//
// A vector is cut into groups. Each group is rotated by a Hadamard matrix, which spreads its few
// large channels over all of them, and is stored as its codes followed by an f32 scale. A rotation
// changes no dot product, so attention rotates its queries alike, and only its outputs back.
//
// At 4 and 5 bits, byte i holds the top four bits of codes i and i + group / 2, and a code stands
// for the middle of its step. At 5 bits the lowest bit of each code follows, in order.
#pragma once

#include "../row_jobs.h"
#include "row_prefetch.h"

namespace {

constexpr int kVectorsAhead = 48;

struct HadamardMatrix {
  float rows[kLanes][kLanes];

  constexpr HadamardMatrix() : rows{} {
    for (int i = 0; i < kLanes; ++i) {
      for (int j = 0; j < kLanes; ++j) rows[i][j] = __builtin_popcount(i & j) % 2 ? -1 : 1;
    }
  }
};

// A matrix product mixes the lanes of each register, and butterflies mix the registers.
template <int Group>
inline void rotate_group(const float* x, float* out) {
  static constexpr HadamardMatrix kMatrix;
  constexpr int kParts = Group / kLanes;
  F32 parts[kParts] = {};
  WARMLM_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    WARMLM_UNROLL for (int p = 0; p < kParts; ++p) {
      parts[p] = fma(splat(x[p * kLanes + lane]), load(kMatrix.rows[lane]), parts[p]);
    }
  }
  WARMLM_UNROLL for (int stride = 1; stride < kParts; stride *= 2) {
    WARMLM_UNROLL for (int p = 0; p < kParts; ++p) {
      if (p & stride) continue;
      const F32 sum = parts[p] + parts[p + stride];
      parts[p + stride] = parts[p] - parts[p + stride];
      parts[p] = sum;
    }
  }
  const F32 gain = splat(1 / __builtin_sqrtf(Group));
  WARMLM_UNROLL for (int p = 0; p < kParts; ++p) store(out + p * kLanes, parts[p] * gain);
}

// Writes the codes of a group, and returns its scale.
template <int Group>
inline float encode_bytes(const float* x, int8_t* out) {
  F32 largest = splat(0);
  for (int i = 0; i < Group; i += kLanes) largest = max(largest, abs(load(x + i)));
  const float scale = max_of(largest) / 127;
  const F32 inverse = splat(scale > 1e-30f ? 1 / scale : 0);
  for (int i = 0; i < Group; i += kLanes) store(out + i, nearest(load(x + i) * inverse));
  return scale;
}

template <int Group, int Bits>
inline float encode_nibbles(const float* x, int8_t* out) {
  // Rotated numbers are close to normally distributed, and for those these steps err least.
  constexpr float kStepInDeviations = Bits == 4 ? 0.335f : 0.18f;
  constexpr int kHalfRange = 1 << (Bits - 1);
  F32 squares = splat(0);
  for (int i = 0; i < Group; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  const float energy = sum_of(squares);
  const float step = kStepInDeviations * __builtin_sqrtf(energy / Group);
  const F32 inverse = splat(step > 1e-15f ? 1 / step : 0);

  int8_t codes[Group];
  F32 products = splat(0);
  for (int i = 0; i < Group; i += kLanes) {
    const F32 steps = load(x + i) * inverse - splat(0.5f);
    const I32 code = nearest(min(max(steps, splat(-kHalfRange)), splat(kHalfRange - 1)));
    products = fma(to_floats(code) + splat(0.5f), load(x + i), products);
    store(codes + i, code);
  }
  for (int i = 0; i < Group / 2; ++i) {
    const uint8_t low = codes[i] >> (Bits - 4) & 15;
    const uint8_t high = codes[i + Group / 2] >> (Bits - 4) & 15;
    out[i] = int8_t(high << 4 | low);
  }
  for (int i = 0; Bits == 5 && i < Group / 8; ++i) {
    // The product gathers the lowest bit of each of eight bytes in its top byte.
    const uint64_t lowest = read<uint64_t>(codes + 8 * i) & 0x0101010101010101;
    out[Group / 2 + i] = int8_t(lowest * 0x0102040810204080 >> 56);
  }
  // This scale keeps the group's length along itself, so that scores are not shrunk on average.
  return step > 1e-15f ? energy / sum_of(products) : 0;
}

template <int Group, int Bits>
inline void decode_group(const int8_t* in, float* out) {
  const float scale = read<float>(in + Group * Bits / 8);
  if constexpr (Bits == 8) {
    WARMLM_UNROLL for (int i = 0; i < Group; i += kLanes) {
      store(out + i, to_floats(widen(in + i)) * splat(scale));
    }
    return;
  }
  auto decode = [&](I32 nibbles, int start) __attribute__((always_inline)) {
    F32 middle = splat(scale / 2);
    if constexpr (Bits == 5) {
      I32 own_bit;
      WARMLM_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        own_bit[lane] = int32_t(1u << (start + lane) % 32);
      }
      const I32 lowest = splat_word(in + Group / 2 + start / 32 * 4) & own_bit;
      middle = lowest != 0 ? splat(1.5f * scale) : middle;
    }
    store(out + start, fma(to_floats(nibbles), splat((Bits - 3) * scale), middle));
  };
  WARMLM_UNROLL for (int i = 0; i < Group / 2; i += kLanes) {
    const I32 bytes = widen(in + i);
    decode(bytes << 28 >> 28, i);
    decode(bytes >> 4, i + Group / 2);
  }
}

// The type of a vector's elements at 8 bits in groups of 64, which attention can read in place.
enum class Coded : int8_t {};

// Returns the elements from `start + more` on, which must be in the group that `start` is in.
inline F32 load_part(const Coded* vector, int start, int more = 0) {
  const int8_t* group = (const int8_t*)vector + unsigned(start) / 64 * (64 + sizeof(float));
  return to_floats(widen(group + unsigned(start) % 64 + more)) * splat(read<float>(group + 64));
}

template <class T>
inline F32 load_part(const T* vector, int start, int more = 0) {
  return load(vector + start + more);
}

inline bool is_coded(const HeadVectors& vectors) {
  return vectors.bits == 8 && vectors.size % 64 == 0;
}

// Calls `body` with the size of a vector's groups as a compile-time constant.
template <class Body>
inline void with_group(int size, Body body) {
  size % 64 ? body(Count<32>{}) : body(Count<64>{});
}

template <class Body>
inline void with_format(int size, int bits, Body body) {
  with_group(size, [&](auto group) {
    if (bits == 4) return body(group, Count<4>{});
    if (bits == 5) return body(group, Count<5>{});
    body(group, Count<8>{});
  });
}

void rotate_groups(const float* x, float* out, int size) {
  with_group(size, [&]<int Group>(Count<Group>) {
    for (int i = 0; i < size; i += Group) rotate_group<Group>(x + i, out + i);
  });
}

void quantize_kv(const float* x, void* out, int size, int bits) {
  with_format(size, bits, [&]<int Group, int Bits>(Count<Group>, Count<Bits>) {
    auto* codes = (int8_t*)out;
    for (int i = 0; i < size; i += Group, codes += Group * Bits / 8 + sizeof(float)) {
      float rotated[Group];
      rotate_group<Group>(x + i, rotated);
      float scale;
      if constexpr (Bits == 8) {
        scale = encode_bytes<Group>(rotated, codes);
      } else {
        scale = encode_nibbles<Group, Bits>(rotated, codes);
      }
      __builtin_memcpy(codes + Group * Bits / 8, &scale, sizeof scale);
    }
  });
}

// Decodes the positions from `first` to `end` into `out`, and returns them as f32 vectors that
// still go by their own positions. They stay rotated.
HeadVectors dequantize(const HeadVectors& vectors, int first, int end, float* out) {
  if (!vectors.size) return vectors;
  with_format(vectors.size, vectors.bits, [&]<int Group, int Bits>(Count<Group>, Count<Bits>) {
    constexpr int kGroupBytes = Group * Bits / 8 + sizeof(float);
    const size_t ahead = kVectorsAhead * vectors.stride;
    const int8_t* in = (const int8_t*)vectors.data + first * vectors.stride;
    float* const last = out + (end - first) * vectors.size;
    for (float* next = out; next < last; next += Group, in += kGroupBytes) {
      prefetch(in + ahead, kGroupBytes);
      decode_group<Group, Bits>(in, next);
    }
  });
  const size_t stride = vectors.size * sizeof(float);
  return {(const void*)(uintptr_t(out) - first * stride), stride, vectors.size};
}

// These return the job with its keys, or its values, readable from `first` to `end`.
inline AttentionJob with_keys_decoded(AttentionJob job, int first, int end) {
  KeysAndValues& kv = job.kv;
  if (!kv.keys.bits) return job;
  kv.keys = dequantize(kv.keys, first, end, job.decoded);
  kv.key_ends = dequantize(kv.key_ends, first, end, job.decoded + (end - first) * kv.keys.size);
  return job;
}

inline AttentionJob with_values_decoded(AttentionJob job, int first, int end) {
  if (job.kv.values.bits) job.kv.values = dequantize(job.kv.values, first, end, job.decoded);
  return job;
}

}  // namespace
