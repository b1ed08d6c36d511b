// A panel of bf16 times activations that are rounded to bf16, on AVX-512's BF16 extension. Its dot
// product does twice the work of a fused multiply and add.
#include "tiles.h"

namespace {

constexpr Layout kBf16 = {Codes::bf16, 16, 32, Scales::none};
constexpr int kPairs = kBf16.group / 2;
constexpr int kBlockBytes = kPairs * 4;
constexpr int kPairsAPrefetch = 4;
constexpr int kTileRows = 12;

void round_row(const float* row, int columns, uint8_t* blocks) {
  for (int first = 0; first < columns; first += kBf16.group, blocks += kBlockBytes) {
    const int left = columns - first;
    const F32 low = load(row + first, left);
    const F32 high = left > kLanes ? load(row + first + kLanes, left - kLanes) : splat(0);
    const __m512bh rounded = _mm512_cvtne2ps_pbh(high, low);
    __builtin_memcpy(blocks, &rounded, kBlockBytes);
  }
}

template <int Rows>
[[gnu::noinline]] void bf16_tile(const PanelJob& job, int first, Prefetcher& shared) {
  const int steps = job.geometry->steps;
  const uint8_t* blocks = job.input + size_t(first) * steps * kBlockBytes;
  Reader<kBf16> reader(*job.geometry, job.panel);
  Prefetcher prefetcher = shared;
  F32 sums[Rows][kPanelVectors] = {};
  for (int step = 0; step < steps; ++step, reader.advance(), blocks += Rows * kBlockBytes) {
    _Pragma("GCC unroll 1") for (int part = 0; part < kPairs; part += kPairsAPrefetch) {
      prefetcher.step();
      WARMLM_UNROLL for (int i = 0; i < kPairsAPrefetch; ++i) {
        I32 weights[kPanelVectors];
        WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = reader.pair(part + i, v);
        WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
          const I32 inputs = splat_word(blocks + r * kBlockBytes + (part + i) * 4);
          WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            sums[r][v] = _mm512_dpbf16_ps(sums[r][v], (__m512bh)weights[v], (__m512bh)inputs);
          }
        }
      }
    }
  }
  shared = prefetcher;
  finish_tile<Rows>(job, first, sums);
}

void multiply_bf16(const PanelJob& job) {
  // With so little arithmetic, the CPU's own prefetcher does best when it is left every other line.
  const int stride = job.rows <= 2 ? 2 * kCacheLine : kCacheLine;
  Prefetcher prefetcher(job, job.geometry->steps * kPairs / kPairsAPrefetch, job.tiles == 1,
                        stride);
  for_each_tile<kTileRows>(
      job, [&](auto rows, int first) { bf16_tile<decltype(rows)::value>(job, first, prefetcher); });
}

}  // namespace

namespace warmlm {

extern const Kernel WARMLM_TABLE = {.block_bytes = kBlockBytes,
                                    .prepare = round_row,
                                    .tile_rows = [](int) { return kTileRows; },
                                    .multiply = multiply_bf16,
                                    .read_row = read_row<kBf16>};

}  // namespace warmlm
