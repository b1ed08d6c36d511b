// What the matrix kernels share. A tile is a few input rows, whose sums stay in registers while a
// whole panel passes by.
#pragma once

#include "principal.h"
#include "reader.h"

namespace {

// Cache lines that are asked for at a time. On Arm's narrow cores, a turn of the loop for each line
// would be a tenth of a decode's instructions.
#ifdef __aarch64__
constexpr int kPrefetchLines = 4;
#else
constexpr int kPrefetchLines = 1;
#endif

// Asks for weights before they are needed, at an even pace over all of a panel's tiles, so that
// memory is busy for as long as the arithmetic is.
class Prefetcher {
 public:
  // Each tile calls `step` `steps` times. A job that reads its panel only as it multiplies, and
  // only once, is `streaming`, and runs just ahead. Any other fetches the next panel.
  Prefetcher(const PanelJob& job, int steps, bool streaming,
             int stride = kPrefetchLines * kCacheLine)
      : next_(job.panel + (streaming ? kPrefetchDistance : job.geometry->panel_bytes)),
        goal_(next_),
        pace_((uint32_t(job.geometry->panel_bytes) - 1) / uint32_t(steps * job.tiles) + 1),
        stride_(stride) {}

  void step() {
    for (goal_ += pace_; next_ < goal_; next_ += stride_) {
      WARMLM_UNROLL for (int line = 0; line < kPrefetchLines; ++line) {
        __builtin_prefetch(next_ + line * kCacheLine, 0, kPrefetchesToL1 ? 3 : 2);
      }
    }
  }

 private:
  const uint8_t* next_;
  const uint8_t* goal_;
  size_t pace_;
  size_t stride_;
};

// Writes the results of `rows` input rows, from `first` on.
[[gnu::noinline]] void store_tile(const PanelJob& job, int first, int rows,
                                  F32 (*sums)[kPanelVectors]) {
  add_principal(job, first, rows, sums);
  // These are copied, since for all that the compiler knows, each store could change the job.
  const F32 gain = splat(job.gain);
  const int width = job.width;
  const int first_output = job.first_output;
  const float* bias = job.bias;
  float* const* outputs = job.outputs + first;
  const auto store_rows = [&](int width) __attribute__((always_inline)) {
    for (int r = 0; r < rows; ++r) {
      float* out = outputs[r] + first_output;
      for (int at = 0; at < width; at += kLanes) {
        F32 result = sums[r][at / kLanes] * gain;
        if (bias) result += load(bias + first_output + at, width - at);
        store(out + at, result, width - at);
      }
    }
  };
  if (width == kPanelRows) return store_rows(kPanelRows);  // quicker, as a constant
  store_rows(width);
}

// Only this copy has its address taken, which leaves the caller's sums free to stay in registers.
template <int Rows>
[[gnu::always_inline]] inline void finish_tile(const PanelJob& job, int first,
                                               const F32 (&sums)[Rows][kPanelVectors]) {
  F32 results[Rows][kPanelVectors];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) results[r][v] = sums[r][v];
  }
  store_tile(job, first, Rows, results);
}

// A tile writes a little to each of several far-apart rows, which hardware prefetchers miss.
inline void prefetch_outputs(const PanelJob& job, int first, int end) {
  for (int row = first; row < end; ++row) {
    const float* out = job.outputs[row] + job.first_output;
    WARMLM_UNROLL for (size_t at = 0; at < kPanelRows; at += kCacheLine / sizeof(float)) {
      __builtin_prefetch(out + at, 1);
    }
  }
}

// Calls `body` with each tile's height, as a compile-time constant, and its first row.
template <int MaxRows, class Body>
inline void for_each_tile(const PanelJob& job, Body body) {
  for (int tile = 0, first = 0; tile < job.tiles; ++tile) {
    const int end = int64_t(tile + 1) * job.rows / job.tiles;
    prefetch_outputs(job, first, end);
    with_count<MaxRows>(end - first, [&](auto rows) { body(rows, first); });
    first = end;
  }
}

}  // namespace
