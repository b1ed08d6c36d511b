// Takes an input's part along the principal directions out of it, and adds that part's result back
// to a tile. weights/principal.h says why.
#pragma once

#include "reader.h"

namespace {

constexpr int kDirectionsAtOnce = 4;  // as many as `store_sums` adds up

// Returns the sum of the magnitudes that the row has lost, in lanes.
template <int Count>
F32 take_out(const float* directions, const float* row, int columns, float* amounts, float* rest) {
  F32 sums[kDirectionsAtOnce] = {};
  for (int i = 0; i < columns; i += kLanes) {
    WARMLM_UNROLL for (int d = 0; d < Count; ++d) {
      sums[d] = fma(load(row + i), load(directions + d * columns + i), sums[d]);
    }
  }
  float found[kDirectionsAtOnce];
  store_sums(found, sums[0], sums[1], sums[2], sums[3]);
  F32 negated[Count];
  WARMLM_UNROLL for (int d = 0; d < Count; ++d) {
    amounts[d] = found[d];
    negated[d] = splat(-found[d]);
  }
  F32 lost = splat(0);
  for (int i = 0; i < columns; i += kLanes) {
    const F32 whole = load(row + i);
    F32 left = whole;
    WARMLM_UNROLL for (int d = 0; d < Count; ++d) {
      left = fma(negated[d], load(directions + d * columns + i), left);
    }
    store(rest + i, left);
    lost += abs(whole) - abs(left);
  }
  return lost;
}

inline const float* split_along(const float* directions, int count, const float* row, int columns,
                                float* amounts, float* rest) {
  F32 lost = splat(0);
  for (int first = 0; first < count; first += kDirectionsAtOnce) {
    with_count<kDirectionsAtOnce>(count - first, [&](auto some) {
      lost += take_out<decltype(some)::value>(directions + first * columns, first ? rest : row,
                                              columns, amounts + first, rest);
    });
  }
  if (sum_of(lost) > 0) return rest;
  // The row has a huge channel that the directions lack, and they would spread it over the others.
  __builtin_memset(amounts, 0, count * sizeof(float));
  return row;
}

// These are read once the panel is done, and would not be in any cache.
inline void prefetch_principal(const PanelJob& job) {
  for (int d = 0; d < job.directions; ++d) __builtin_prefetch(job.along + d * kPanelRows);
}

inline void add_principal(const PanelJob& job, int first, int rows, F32 (*sums)[kPanelVectors]) {
  const int count = job.directions;
  for (int d = 0; d < count; ++d) {
    const Half* halves = (const Half*)job.along + d * kPanelRows;
    F32 along[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) along[v] = load(halves + v * kLanes);
    const float* amounts = job.amounts + first * count + d;
    for (int r = 0; r < rows; ++r) {
      const F32 amount = splat(amounts[r * count]);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = fma(amount, along[v], sums[r][v]);
      }
    }
  }
}

}  // namespace
