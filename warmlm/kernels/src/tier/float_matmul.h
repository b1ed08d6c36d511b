// A panel of floats times rows of f32 activations.
#pragma once

#include "tiles.h"

namespace {

constexpr int kFloatGroup = 32;
constexpr int kPartColumns = 8;  // of a group, which are unrolled
// A tile of so few rows waits for memory, and prefetches in each part. A taller one does it once.
constexpr int kStreamingRows = 2;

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
    if constexpr (Rows > kStreamingRows) prefetcher.step();
    Reader<L> part = reader;
    _Pragma("GCC unroll 1") for (const float* x = inputs; x < inputs + kFloatGroup;
                                 x += kPartColumns, part.skip_floats(kPartColumns)) {
      if constexpr (Rows <= kStreamingRows) prefetcher.step();
      WARMLM_UNROLL for (int column = 0; column < kPartColumns; ++column) {
        F32 weights[kPanelVectors];
        WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          weights[v] = part.floats(column, v);
          if constexpr (L.scales != Scales::none) weights[v] *= scales[v];
        }
        WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
          const F32 input = splat(x[r * kFloatGroup + column]);
          WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            add_product(sums[r][v], weights[v], input);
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
  const int each_group = job.rows <= kStreamingRows ? kFloatGroup / kPartColumns : 1;
  Prefetcher prefetcher(job, job.geometry->steps * each_group, job.tiles == 1);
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
