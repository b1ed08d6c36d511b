// A panel of floats times rows of f32 activations.
#pragma once

#include "tiles.h"

namespace {

constexpr int kFloatGroup = 32;

// Copies a row, and pads it with zeros to whole groups.
void pad_row(const float* row, int columns, uint8_t* blocks) {
  const int padding = -columns & (kFloatGroup - 1);
  __builtin_memcpy(blocks, row, columns * sizeof(float));
  __builtin_memset(blocks + columns * sizeof(float), 0, padding * sizeof(float));
}

template <Layout L, int Rows>
[[gnu::noinline]] void float_tile(const PanelJob& job, int first, Prefetcher& shared) {
  static_assert(L.group == kFloatGroup);
  const int steps = job.geometry->steps;
  const float* inputs = (const float*)job.input + size_t(first) * steps * kFloatGroup;
  Reader<L> reader(*job.geometry, job.panel);
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  for (int step = 0; step < steps; ++step, reader.advance(), inputs += Rows * kFloatGroup) {
    F32 scales[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) scales[v] = reader.scaling(0, v).scale;
    _Pragma("GCC unroll 1") for (int part = 0; part < kFloatGroup / 8; ++part) {
      prefetcher.step();
      WARMLM_UNROLL for (int i = 0; i < 8; ++i) {
        const int column = 8 * part + i;
        F32 weights[kPanelVectors];
        WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          weights[v] = reader.floats(column, v);
          if constexpr (L.scales != Scales::none) weights[v] *= scales[v];
        }
        WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
          const F32 input = splat(inputs[r * kFloatGroup + column]);
          WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            sums[r][v] = fma(weights[v], input, sums[r][v]);
          }
        }
      }
    }
  }
  shared = prefetcher;
  finish_tile<Rows>(job, first, sums);
}

template <Layout L>
void multiply_floats(const PanelJob& job) {
  Prefetcher prefetcher(job, job.geometry->steps * kFloatGroup / 8, job.tiles == 1);
  for_each_tile<kFloatRows>(job, [&](auto rows, int first) {
    float_tile<L, decltype(rows)::value>(job, first, prefetcher);
  });
}

template <Layout L>
constexpr Kernel kFloatKernel = {.block_bytes = kFloatGroup * sizeof(float),
                                 .prepare = pad_row,
                                 .tile_rows = [](int) { return kFloatRows; },
                                 .multiply = multiply_floats<L>,
                                 .read_row = read_row<L>};

}  // namespace
