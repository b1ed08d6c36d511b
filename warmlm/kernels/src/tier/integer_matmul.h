// A panel of integer codes times rows of activations that are quantised to int8.
//
// A group's dot product is an exact integer, whichever instructions compute it. The floats that
// follow are added in the order of the groups. So all of the kernels here give the same bits.
#pragma once

#include "activations.h"
#include "panels.h"
#include "tiles.h"

#ifdef __aarch64__
#include "neon_group.h"
#endif

namespace {

template <class Stored, class Widened>
void widen_panel(const PanelJob& job) {
  constexpr int kQuads = Stored::kGroup / 4;
  Stored panel(*job.geometry, job.panel);
  auto* out = (typename Widened::Step*)job.scratch;
  for (int left = job.geometry->steps; left > 0; --left, panel.advance()) {
    WARMLM_UNROLL for (int group = 0; group < Stored::kStepGroups; ++group, ++out) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        I32 operands[kQuads];
        WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
          operands[quad] = panel.operand(group * kQuads + quad, v);
        }
        const Scaling scaling = panel.centred(group, v);
#ifdef __aarch64__
        arrange_widened<Stored::kOffset>(operands);
#endif
        WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) out->operands[quad][v] =
            operands[quad];
        out->scalings[0][v] = scaling.scale;
        if constexpr (Stored::kHasBias) out->scalings[1][v] = scaling.bias;
      }
    }
  }
}

#ifndef __aarch64__

// Computes the dot products of one group, for each input row and each row of the panel.
template <int Rows, class Panel>
[[gnu::always_inline]] inline void dot_group(const Panel& panel, int group, const uint8_t* blocks,
                                             I32 (&dots)[Rows][kPanelVectors]) {
  constexpr int kBlock = Panel::kGroup + sizeof(BlockTail);
  constexpr int kQuads = Panel::kGroup / 4;
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    const I32 start = splat_word(blocks + r * kBlock + Panel::kGroup + offsetof(BlockTail, start));
    WARMLM_UNROLL for (I32& dot : dots[r]) dot = start;
  }
  WARMLM_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
    I32 weights[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      weights[v] = panel.operand(group * kQuads + quad, v);
    }
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const I32 inputs = splat_word(blocks + r * kBlock + quad * 4);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = Panel::Dot::add(dots[r][v], weights[v], inputs);
      }
    }
  }
}

template <int Rows, class Panel>
[[gnu::always_inline]] inline void add_group(const Panel& panel, int group, const uint8_t* blocks,
                                             F32 (&sums)[Rows][kPanelVectors]) {
  constexpr int kBlock = Panel::kGroup + sizeof(BlockTail);
  Scaling scalings[kPanelVectors];  // read first, as they are first in memory
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) scalings[v] = panel.centred(group, v);
  I32 dots[Rows][kPanelVectors];
  dot_group(panel, group, blocks, dots);
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const Scaling& scaling = scalings[v];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const auto* tail = (const BlockTail*)(blocks + r * kBlock + Panel::kGroup);
      if constexpr (Panel::kHasBias) sums[r][v] = fma(scaling.bias, splat(tail->sum), sums[r][v]);
      const F32 dot = to_floats(Panel::Dot::finish(dots[r][v]));
      sums[r][v] = fma(dot, scaling.scale * splat(tail->scale), sums[r][v]);
    }
  }
}

#endif

template <class Panel, int Rows>
[[gnu::noinline]] void integer_tile(const PanelJob& job, const Panel& start, int first,
                                    Prefetcher& shared) {
  constexpr int kBlock = Panel::kGroup + sizeof(BlockTail);
  const int groups = job.geometry->columns / Panel::kGroup;
  const uint8_t* blocks = job.input + size_t(first) * groups * kBlock;
  Panel panel = start;
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  for (int left = groups; left > 0; left -= Panel::kStepGroups, panel.advance()) {
    WARMLM_UNROLL for (int group = 0; group < Panel::kStepGroups; ++group) {
      prefetcher.step();
      add_group(panel, group, blocks, sums);
      blocks += Rows * kBlock;
    }
  }
  shared = prefetcher;
  finish_tile<Rows>(job, first, sums);
}

template <class Panel, int MaxRows>
[[gnu::noinline]] void integer_tiles(const PanelJob& job, const Panel& panel, bool streaming) {
  Prefetcher prefetcher(job, job.geometry->columns / Panel::kGroup, streaming);
  for_each_tile<MaxRows>(job, [&](auto rows, int first) {
    integer_tile<Panel, decltype(rows)::value>(job, panel, first, prefetcher);
  });
}

template <Layout L>
struct IntegerKernel {
  using Stored = StoredPanel<L>;
  using Widened = WidenedPanel<L.group, Stored::kHasBias, typename Stored::Dot>;

  // Widening pays only over several tiles. But kernels that do without it are compiled for each
  // layout and each height of tile, which takes long. So rare layouts have short ones.
  static constexpr int kStoredTileRows = L.bits >= 4 ? kStoredRows : 2;
  static constexpr bool kCommonest = L.bits == 4 && L.group == 64;
  // Codes in two planes are dear to unpack, so those of 5 and 6 bits are widened for a second tile.
  static constexpr bool kDear = L.bits == 5 || L.bits == 6;
  static constexpr int kMostStoredRows = kStoredTileRows * (kCommonest ? kStoredTiles
                                                            : kDear    ? 1
                                                                       : 2);

  static int tile_rows(int rows) {
    return rows <= kMostStoredRows ? kStoredTileRows : Stored::Dot::kWidenedRows;
  }

  static void multiply(const PanelJob& job) {
    prefetch_principal(job);
    if (job.rows <= kMostStoredRows) {
      const Stored panel(*job.geometry, job.panel);
      return integer_tiles<Stored, kStoredTileRows>(job, panel, job.tiles == 1);
    }
    widen_panel<Stored, Widened>(job);
    integer_tiles<Widened, Stored::Dot::kWidenedRows>(job, Widened(job.scratch), false);
  }

  static constexpr Kernel kKernel = {
      .block_bytes = L.group + sizeof(BlockTail),
      .prepare = quantize_row<L.group, typename Stored::Dot, Stored::kOffset>,
      .tile_rows = tile_rows,
      .multiply = multiply,
      .read_row = read_row<L>};
};

}  // namespace
