// A panel of floats times rows of f32 activations, with both rounded to int16 on the way. On x86 an
// instruction multiplies twice as many int16 as floats.
//
// Every vector is scaled to one length. No element can then exceed that length, nor any dot product
// its square (by the Cauchy-Schwarz inequality), so a whole row adds up exactly in 32 bits. The
// rounding changes a vector of 1,024 elements by 0.03% of its length, a fifth of what bf16 does.
#pragma once

#include "float_matmul.h"

namespace {

constexpr float kWordLength = 32000;
constexpr float kLeastSquares = 1e-30f;  // so that a vector of zeros has a scale
constexpr int kWordPairs = kFloatGroup / 2;
constexpr int kWordBlockBytes = kFloatGroup * sizeof(int16_t);

using NarrowWords = int16_t __attribute__((vector_size(kLanes * sizeof(int16_t))));

inline float scale_for(float squares) {
  return __builtin_sqrtf(squares + kLeastSquares) / kWordLength;
}

inline F32 scales_for(F32 squares) {
  F32 scales;
  for (int lane = 0; lane < kLanes; ++lane) scales[lane] = scale_for(squares[lane]);
  return scales;
}

// Rounds two vectors into the halves of each lane.
inline I32 paired(F32 first, F32 second) {
  return (nearest(first) & 0xffff) | nearest(second) << 16;
}

// Writes a vector's codes, padded with zeros to whole groups, and returns its scale.
float round_to_words(const float* vector, int size, int16_t* codes) {
  F32 squares = splat(0);
  for (int i = 0; i < size; i += kLanes) {
    const F32 x = load(vector + i, size - i);
    squares = fma(x, x, squares);
  }
  const float scale = scale_for(sum_of(squares));
  const F32 inverse = splat(1 / scale);
  __builtin_memset(codes + size, 0, (-size & (kFloatGroup - 1)) * sizeof(int16_t));
  for (int i = 0; i < size; i += kLanes) {
    const I32 rounded = nearest(load(vector + i, size - i) * inverse);
    const NarrowWords words = __builtin_convertvector(rounded, NarrowWords);
    __builtin_memcpy(codes + i, &words, sizeof words);
  }
  return scale;
}

// The first block holds the row's scale, and the others its codes.
void prepare_words(const float* row, int columns, uint8_t* blocks) {
  const float scale = round_to_words(row, columns, (int16_t*)(blocks + kWordBlockBytes));
  __builtin_memcpy(blocks, &scale, sizeof scale);
}

// A panel that was rounded once for all of its tiles.
struct WordPanel {
  using Pair = I32[kPanelVectors];  // two columns of each row
  F32 scales[kPanelVectors];
  Pair* pairs;
};

// `for_each_pair(body)` calls `body(pair, vector, first column, second column)` for a whole panel.
template <class ForEachPair>
inline WordPanel round_panel(void* memory, ForEachPair for_each_pair) {
  F32 squares[kPanelVectors] = {};
  for_each_pair(
      [&](int, int v, F32 first, F32 second) { squares[v] += fma(first, first, second * second); });
  WordPanel panel = {.scales = {}, .pairs = (WordPanel::Pair*)memory};
  F32 inverses[kPanelVectors];
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    panel.scales[v] = scales_for(squares[v]);
    inverses[v] = splat(1) / panel.scales[v];
  }
  for_each_pair([&, pairs = panel.pairs](int pair, int v, F32 first, F32 second) {
    pairs[pair][v] = paired(first * inverses[v], second * inverses[v]);
  });
  return panel;
}

template <Layout L>
WordPanel round_weights(const PanelJob& job) {
  return round_panel(job.scratch, [&](auto body) {
    Reader<L> reader(*job.geometry, job.panel);
    for (int pair = 0, end = job.geometry->steps * kWordPairs; pair < end; ++pair) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        body(pair, v, reader.floats(0, v), reader.floats(1, v));
      }
      reader.skip_floats(2);
    }
  });
}

// Adds the products of some of a panel's pairs with those of rows that are `stride` pairs apart.
template <int Rows>
[[gnu::always_inline]] inline void add_word_tile(const WordPanel::Pair* panel, const int32_t* rows,
                                                 size_t stride, int pairs,
                                                 I32 (&dots)[Rows][kPanelVectors]) {
  do {
    I32 columns[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) columns[v] = (*panel)[v];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const I32 inputs = splat_word(rows + r * stride);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = add_word_products(dots[r][v], columns[v], inputs);
      }
    }
    ++panel;
    ++rows;
  } while (--pairs);
}

template <int Rows>
[[gnu::noinline]] void word_tile(const PanelJob& job, const WordPanel& panel, int first,
                                 Prefetcher& shared) {
  const int steps = job.geometry->steps;
  const uint8_t* scales = job.input + size_t(first) * (steps + 1) * kWordBlockBytes;
  const uint8_t* blocks = scales + Rows * kWordBlockBytes;
  Prefetcher prefetcher = shared;
  I32 dots[Rows][kPanelVectors] = {};
  for (int step = 0; step < steps; ++step, blocks += Rows * kWordBlockBytes) {
    prefetcher.step();
    const WordPanel::Pair* weights = panel.pairs + step * kWordPairs;
    add_word_tile(weights, (const int32_t*)blocks, kWordPairs, kWordPairs, dots);
  }
  shared = prefetcher;
  F32 sums[Rows][kPanelVectors];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    const F32 scale = splat(read<float>(scales + r * kWordBlockBytes));
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[r][v] = to_floats(dots[r][v]) * panel.scales[v] * scale;
    }
  }
  finish_tile<Rows>(job, first, sums);
}

void word_tiles(const PanelJob& job, const WordPanel& panel) {
  Prefetcher prefetcher(job, job.geometry->steps, false);
  for_each_tile<kWordRows>(job, [&](auto rows, int first) {
    word_tile<decltype(rows)::value>(job, panel, first, prefetcher);
  });
}

template <Layout L>
constexpr Kernel kWordKernel = {
    .block_bytes = kWordBlockBytes,
    .header_blocks = 1,
    .prepare = prepare_words,
    .tile_rows = [](int) { return kWordRows; },
    .multiply = [](const PanelJob& job) { word_tiles(job, round_weights<L>(job)); },
    .read_row = read_row<L>};

}  // namespace
