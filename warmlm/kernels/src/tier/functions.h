// The exponential, sine and cosine of a vector.
#pragma once

#include "vector.h"

namespace {

// Exactly zero below -80, so that no denormal slows later arithmetic. NaN stays NaN.
inline F32 exp(F32 x) {
  F32 bounded = min(splat(80), max(splat(-80), x));
  I32 twos = nearest(bounded * splat(1.44269504f));
  F32 n = to_floats(twos);
  F32 rest = fma(n, splat(-1.42860677e-6f), fma(n, splat(-0.693145752f), bounded));
  F32 series = splat(1.f / 720);
  constexpr float kTerms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  WARMLM_UNROLL for (float term : kTerms) series = fma(series, rest, splat(term));
  return (F32)((I32)(series * (F32)((twos + 127) << 23)) & ~(x < splat(-80)));
}

inline F32 tanh(F32 x) {
  const F32 small = exp(abs(x) * splat(-2));
  const F32 magnitude = (splat(1) - small) / (splat(1) + small);
  return (F32)((I32)magnitude | ((I32)x ^ (I32)abs(x)));
}

struct Turn {
  F32 sine, cosine;
};

inline Turn turn_by(F32 angle) {
  I32 halves = nearest(angle * splat(0.318309886f));
  F32 n = to_floats(halves);
  // Pi in two parts, so that the remainder stays accurate at positions in the millions.
  F32 rest = fma(n, splat(8.74227766e-8f), fma(n, splat(-3.14159274f), angle));
  F32 square = rest * rest, sine = splat(1), cosine = splat(1);
  WARMLM_UNROLL for (int k = 14; k > 0; k -= 2) {
    sine = fma(sine * square, splat(-1.f / (k * (k + 1))), splat(1));
    cosine = fma(cosine * square, splat(-1.f / (k * (k - 1))), splat(1));
  }
  I32 sign = halves << 31;
  return {(F32)((I32)(sine * rest) ^ sign), (F32)((I32)cosine ^ sign)};
}

}  // namespace
