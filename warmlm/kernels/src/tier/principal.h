// Takes an input's part along a direction out of it. weights/matmul.h says why.
#pragma once

#include "vector.h"

namespace {

float split_along(const float* direction, const float* row, int columns, float* rest) {
  F32 sum = splat(0);
  for (int i = 0; i < columns; i += kLanes) {
    sum = accumulate(sum, load(row + i) * load(direction + i));
  }
  const float amount = sum_of(sum);
  F32 shrinking = splat(0);
  for (int i = 0; i < columns; i += kLanes) {
    const F32 whole = load(row + i);
    const F32 left = fma(splat(-amount), load(direction + i), whole);
    store(rest + i, left);
    shrinking = accumulate(shrinking, abs(whole) - abs(left));
  }
  // A text's first token has one huge channel, which this would spread over the others.
  return sum_of(shrinking) > 0 ? amount : 0;
}

}  // namespace
