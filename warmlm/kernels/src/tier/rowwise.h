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

float sum(const float* x, int size) {
  F32 total = splat(0);
  for (int i = 0; i < size; i += kLanes) total += load(x + i, size - i);
  return sum_of(total);
}

void softmax(const float* x, float* out, int size) {
  float largest = x[0];
  for (int i = 1; i < size; ++i) largest = x[i] > largest ? x[i] : largest;
  for (int i = 0; i < size; i += kLanes) {
    store(out + i, exp(load(x + i, size - i) - splat(largest)), size - i);
  }
  const F32 total = splat(sum(out, size));
  for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i, size - i) / total, size - i);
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
