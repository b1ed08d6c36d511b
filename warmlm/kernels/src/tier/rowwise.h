// Operations on one row of activations.
#pragma once

#include "../row_jobs.h"
#include "functions.h"

namespace {

void rms_norm(const float* x, const float* weight, float eps, float* out, int size) {
  F32 squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    F32 part = load(x + i, size - i);
    squares = fma(part, part, squares);
  }
  const F32 scale = splat(1 / __builtin_sqrtf(sum_of(squares) / size + eps));
  for (int i = 0; i < size; i += kLanes) {
    F32 part = load(x + i, size - i) * scale;
    store(out + i, weight ? part * load(weight + i, size - i) : part, size - i);
  }
}

void layer_norm(const float* x, const float* weight, const float* bias, float eps, float* out,
                int size) {
  F32 sum = splat(0);
  for (int i = 0; i < size; i += kLanes) sum += load(x + i, size - i);
  const F32 mean = splat(sum_of(sum) / size);
  for (int i = 0; i < size; i += kLanes) store(out + i, load(x + i, size - i) - mean, size - i);
  rms_norm(out, weight, eps, out, size);
  for (int i = 0; bias && i < size; i += kLanes) {
    store(out + i, load(out + i, size - i) + load(bias + i, size - i), size - i);
  }
}

void rotate(const Rotation& rotation, float position, const float* x, float* out, int heads) {
  const int half = rotation.dims / 2, size = rotation.head_size;
  float sines[kMaxRotationDims / 2], cosines[kMaxRotationDims / 2];
  for (int i = 0; i < half; i += kLanes) {
    Turn turn = turn_by(splat(position) * load(rotation.frequencies + i, half - i));
    store(sines + i, turn.sine), store(cosines + i, turn.cosine);
  }
  for (int head = 0; head < heads; ++head, x += size, out += size) {
    if (rotation.interleaved) {
      for (int i = 0; i < half; ++i) {
        out[2 * i] = x[2 * i] * cosines[i] - x[2 * i + 1] * sines[i];
        out[2 * i + 1] = x[2 * i] * sines[i] + x[2 * i + 1] * cosines[i];
      }
    } else {
      for (int i = 0; i < half; i += kLanes) {
        F32 a = load(x + i, half - i), b = load(x + half + i, half - i);
        store(out + i, a * load(cosines + i) - b * load(sines + i), half - i);
        store(out + half + i, a * load(sines + i) + b * load(cosines + i), half - i);
      }
    }
    for (int i = rotation.dims; i < size; ++i) out[i] = x[i];
  }
}

// With erfc as in Abramowitz and Stegun, 7.1.26, which is right to 1.5e-7.
inline F32 gelu(F32 x) {
  const F32 z = abs(x) * splat(0.707106781f), t = splat(1) / fma(z, splat(0.3275911f), splat(1));
  F32 series = splat(1.061405429f);
  constexpr float kTerms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
  WARMLM_UNROLL for (float term : kTerms) series = fma(series, t, splat(term));
  return fma(abs(x) * splat(-0.5f), series * t * exp(-z * z), max(splat(0), x));
}

// The others are all x * sigmoid(y), since (1 + tanh(z)) / 2 is sigmoid(2z).
inline F32 activation(Activation kind, F32 x) {
  if (kind == Activation::gelu) return gelu(x);
  F32 y = x;
  if (kind == Activation::gelu_tanh) y = x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  if (kind == Activation::gelu_sigmoid) y = x * splat(1.702f);
  return x / (splat(1) + exp(-y));
}

void activate(Activation kind, const float* gate, const float* factor, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    F32 result = activation(kind, load(gate + i, size - i));
    store(out + i, factor ? result * load(factor + i, size - i) : result, size - i);
  }
}

void combine(Arithmetic kind, const float* a, const float* b, float* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    F32 x = load(a + i, size - i), y = load(b + i, size - i);
    F32 result = kind == Arithmetic::add ? x + y : kind == Arithmetic::multiply ? x * y : x / y;
    store(out + i, result, size - i);
  }
}

// Saturates: one infinite key would turn every later token into NaN.
void to_half(const float* x, uint16_t* out, int size) {
  for (int i = 0; i < size; i += kLanes) {
    store((Half*)out + i, min(splat(65504), max(splat(-65504), load(x + i, size - i))), size - i);
  }
}

void to_float(Float type, const void* x, float* out, int size) {
  with_type(type, [&]<class T>(T) {
    for (int i = 0; i < size; i += kLanes)
      store(out + i, load((const T*)x + i, size - i), size - i);
  });
}

}  // namespace
