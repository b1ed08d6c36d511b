// One panel of weights times a batch of rows. jobs.h describes the layouts.
#pragma once

#include "../weights/jobs.h"
#include "vector.h"

namespace {

constexpr int kPanelRows = kLanes * kPanelVectors;
constexpr int kWordBytes = kPanelRows * 4;  // one word of codes for every row of a panel
constexpr int kPrefetchDistance = 2048;
// From this many input rows, it pays to widen a panel's 4-bit codes once for all of them.
constexpr int kUnpackFromRows = 17;

int tile_rows(const Format& format, int rows) {
  if (format.bits == 4) return rows < kUnpackFromRows ? kRowsPacked4 : kRowsUnpacked4;
  return format.bits == 8 ? kRows8 : kRowsFloat;
}

void quantize_row(const Format& format, const float* row, uint8_t* blocks, size_t block_stride) {
  const int group = format.group;
  for (const float* x = row; x < row + format.columns; x += group, blocks += block_stride) {
    F32 largest = splat(1e-30f), sum = splat(0);
    for (int i = 0; i < group; i += kLanes) {
      largest = max(largest, abs(load(x + i)));
      sum += load(x + i);
    }
    const float scale = max_of(largest) / 127;
    const F32 inverse = splat(1 / scale);
    I32 totals = {};
    for (int i = 0; i < group; i += kLanes) {
      I32 codes = nearest(load(x + i) * inverse);
      store((int8_t*)blocks + i, codes);
      totals += codes;
    }
    int pairs[2] = {};  // of each four columns: the first two, and the last two
    WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) pairs[i / 2 % 2] += totals[i];
    auto start = format.bits == 4 ? Dot<4>::start : Dot<8>::start;
    BlockTail tail = {scale, sum_of(sum), start(pairs[0], pairs[1]), 0};
    __builtin_memcpy(blocks + group, &tail, sizeof tail);
  }
}

// Asks for weights before they are needed, at an even pace over all of a panel's tiles, so that
// memory is busy for as long as the arithmetic is.
struct Prefetcher {
  const uint8_t *next, *goal;
  size_t pace;

  Prefetcher(const PanelJob& job, size_t bytes_a_step)
      : next(job.panel + (job.tiles == 1 ? kPrefetchDistance : job.format->panel_bytes)),
        goal(next),
        pace((bytes_a_step + job.tiles - 1) / job.tiles) {}

  void step() {
    for (goal += pace; next < goal; next += kCacheLine) __builtin_prefetch(next, 0, 2);
  }
};

template <int Rows>
inline void store_tile(const PanelJob& job, int first, const F32 (&sums)[Rows][kPanelVectors]) {
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    float* out = job.output + (first + r) * job.output_stride;
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      if (v * kLanes < job.width) store(out + v * kLanes, sums[r][v], job.width - v * kLanes);
    }
  }
}

// Adds the products of four columns. `widen` turns stored codes into one code a byte.
template <int Bits, int Rows, int BlockBytes, class Widen>
[[gnu::always_inline]] inline void add_columns(I32 (&dots)[Rows][kPanelVectors],
                                               const uint8_t* codes, const uint8_t* inputs,
                                               Widen widen) {
  Bytes weights[kPanelVectors];
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    weights[v] = widen(read<Bytes>(codes + v * sizeof(Bytes)));
  }
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    Bytes input = (Bytes)splat_word(inputs + r * BlockBytes);
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      dots[r][v] = Dot<Bits>::add(dots[r][v], weights[v], input);
    }
  }
}

template <int Bits, int Group, bool Unpacked, int Rows>
[[gnu::noinline]] void quantized_tile(const PanelJob& job, int first, Prefetcher& shared) {
  constexpr int kBlock = Group + sizeof(BlockTail), kCodeBytes = kPanelRows * Group * Bits / 8;
  const Format format = *job.format;
  const int groups = format.columns / Group;
  const uint8_t* blocks = (const uint8_t*)job.input + size_t(first) * groups * kBlock;
  const uint8_t *record = job.panel, *unpacked = job.scratch;
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  for (int g = 0; g < groups; ++g) {
    prefetcher.step();
    I32 dots[Rows][kPanelVectors];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      I32 start = splat_word(blocks + r * kBlock + Group + offsetof(BlockTail, start));
      WARMLM_UNROLL for (I32& dot : dots[r]) dot = start;
    }
    if constexpr (Bits == 4 && !Unpacked) {
      WARMLM_UNROLL for (int word = 0; word < Group / 8; ++word) {
        const uint8_t* codes = record + word * kWordBytes;
        add_columns<4, Rows, kBlock>(dots, codes, blocks + word * 8, low_halves);
        add_columns<4, Rows, kBlock>(dots, codes, blocks + word * 8 + 4, high_halves);
      }
    } else {
      WARMLM_UNROLL for (int word = 0; word < Group / 4; ++word) {
        add_columns<Bits, Rows, kBlock>(dots, (Unpacked ? unpacked : record) + word * kWordBytes,
                                        blocks + word * 4, [](Bytes codes) { return codes; });
      }
    }
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      F32 scale, bias;
      with_type(format.type, [&]<class T>(T) {
        scale = load((const T*)(record + kCodeBytes) + v * kLanes);
        bias = load((const T*)(record + kCodeBytes) + kPanelRows + v * kLanes);
      });
      bias = fma(scale, splat(1 << (Bits - 1)), bias);  // the codes were centred
      WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto* tail = (const BlockTail*)(blocks + r * kBlock + Group);
        sums[r][v] = fma(to_floats(Dot<Bits>::finish(dots[r][v])), scale * splat(tail->scale),
                         fma(bias, splat(tail->sum), sums[r][v]));
      }
    }
    record += format.record_bytes, unpacked += kPanelRows * Group, blocks += Rows * kBlock;
  }
  shared = prefetcher;
  store_tile<Rows>(job, first, sums);
}

constexpr int kFloatColumnsAStep = 16;

template <class T>
inline F32 load_weights(const T* column, int vector) {
  return load(column + vector * kLanes);
}

inline F32 load_weights(const Brain* column, int vector) {
  constexpr int kHalf = kPanelVectors / 2;
  const I32 pairs = read<I32>(column + vector % kHalf * 2 * kLanes);
  return (F32)(vector < kHalf ? pairs << 16 : pairs & -65536);
}

template <class T, int Rows>
[[gnu::noinline]] void float_tile(const PanelJob& job, int first, Prefetcher& shared) {
  const int columns = job.format->columns;
  const size_t stride = job.input_stride;
  const float* inputs = (const float*)job.input + first * stride;
  const T* panel = (const T*)job.panel;
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  auto add_column = [&](size_t column) __attribute__((always_inline)) {
    F32 weights[kPanelVectors];
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      weights[v] = load_weights(panel + column * kPanelRows, v);
    }
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      F32 input = splat(inputs[r * stride + column]);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = fma(weights[v], input, sums[r][v]);
      }
    }
  };
  size_t column = 0;
  for (; column + kFloatColumnsAStep <= size_t(columns); column += kFloatColumnsAStep) {
    prefetcher.step();
    WARMLM_UNROLL for (int i = 0; i < kFloatColumnsAStep; ++i) add_column(column + i);
  }
  for (; column < size_t(columns); ++column) add_column(column);
  shared = prefetcher;
  store_tile<Rows>(job, first, sums);
}

template <int MaxRows, class Body>
inline void for_each_tile(const PanelJob& job, Body body) {
  for (int tile = 0, first = 0; tile < job.tiles; ++tile) {
    const int end = int64_t(tile + 1) * job.rows / job.tiles;
    with_count<MaxRows>(end - first, [&](auto rows) { body(rows, first); });
    first = end;
  }
}

template <int Group>
void unpack_panel(const PanelJob& job) {
  Bytes* out = (Bytes*)job.scratch;
  const uint8_t* end = job.panel + job.format->panel_bytes;
  for (const uint8_t* record = job.panel; record < end; record += job.format->record_bytes) {
    for (int word = 0; word < Group / 8; ++word, out += 2 * kPanelVectors) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Bytes codes = read<Bytes>(record + word * kWordBytes + v * sizeof(Bytes));
        out[v] = low_halves(codes), out[kPanelVectors + v] = high_halves(codes);
      }
    }
  }
}

template <int Bits, int Group, bool Unpacked, int MaxRows>
void quantized_tiles(const PanelJob& job) {
  if constexpr (Unpacked) unpack_panel<Group>(job);
  Prefetcher prefetcher(job, job.format->record_bytes);
  for_each_tile<MaxRows>(job, [&](auto rows, int first) {
    quantized_tile<Bits, Group, Unpacked, decltype(rows)::value>(job, first, prefetcher);
  });
}

template <int Group>
void quantized_panel(const PanelJob& job) {
  if (job.format->bits == 8) return quantized_tiles<8, Group, false, kRows8>(job);
  if (job.rows < kUnpackFromRows) return quantized_tiles<4, Group, false, kRowsPacked4>(job);
  quantized_tiles<4, Group, true, kRowsUnpacked4>(job);
}

void multiply_panel(const PanelJob& job) {
  if (job.format->bits) {
    return job.format->group == 32 ? quantized_panel<32>(job) : quantized_panel<64>(job);
  }
  with_type(job.format->type, [&]<class T>(T) {
    Prefetcher prefetcher(job, kFloatColumnsAStep * kPanelRows * sizeof(T));
    for_each_tile<kRowsFloat>(job, [&](auto rows, int first) {
      float_tile<T, decltype(rows)::value>(job, first, prefetcher);
    });
  });
}

}  // namespace
