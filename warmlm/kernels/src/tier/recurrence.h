// The recurrent layers: a short convolution, and linear attention.
//
// Both go a token at a time, with their state in registers or in L1. A chunked form would round
// differently for each place where a prompt is cut, and a cache hit would change the answer.
#pragma once

#include "elementwise.h"
#include "row_prefetch.h"

namespace {

// A job reads a few cache lines of each token's row, and the rows are pages apart.
constexpr int kRowsAhead = 2;

template <int Taps>
void convolve_taps(const ConvolutionJob job) {
  const int channels = job.input.width;
  for (int row = 0; row < job.rows; ++row) {
    const float* input = job.input.data + row * job.input.stride;
    float* output = job.output.data ? job.output.data + row * job.output.stride : nullptr;
    for (int channel = 0; channel < channels; channel += kLanes) {
      float* history = job.history + channel;
      __builtin_prefetch(input + job.input.stride + channel);
      F32 total = load(job.weights + Taps * job.stride + channel);
      WARMLM_UNROLL for (int tap = 0; tap < Taps; ++tap) {
        const F32 x = tap + 1 < Taps ? load(history + tap * job.stride)
                                     : load(input + channel, channels - channel);
        total = fma(x, load(job.weights + tap * job.stride + channel), total);
        if (tap > 0) store(history + (tap - 1) * job.stride, x);
      }
      if (!output) continue;
      __builtin_prefetch(output + job.output.stride + channel);
      store(output + channel, job.silu ? gated(total, total) : total, channels - channel);
    }
  }
}

void convolve(const ConvolutionJob& job) {
  with_count<kMaxTaps>(job.taps, [&](auto taps) { convolve_taps<decltype(taps)::value>(job); });
}

// Gives key . (decay * state). Even and odd elements have sums of their own, to hide latency.
template <int Vectors, bool DecayEach>
inline void recall(const float* state, const float* key, const float* decay, int size, F32* out) {
  F32 sums[2][Vectors] = {};
  auto add = [&](int element, F32* sum) {
    const F32 weight = splat(DecayEach ? key[element] * decay[element] : key[element]);
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) sum[v] =
        fma(weight, load(state + (element * Vectors + v) * kLanes), sum[v]);
  };
  for (int element = 0; element + 1 < size; element += 2) {
    add(element, sums[0]);
    add(element + 1, sums[1]);
  }
  if (size % 2) add(size - 1, sums[0]);
  WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) out[v] =
      (sums[0][v] + sums[1][v]) * splat(DecayEach ? 1 : *decay);
}

template <int Vectors, bool DecayEach>
void attend_linearly_over(const LinearAttentionJob job) {
  const int size = job.keys.width;
  const int columns = job.values.width;
  for (int row = 0; row < job.rows; ++row) {
    auto row_of = [row](const Rows& rows) { return rows.data + row * rows.stride; };
    const float* query = row_of(job.queries);
    const float* key = row_of(job.keys);
    const float* decay = row_of(job.decays);
    if (row + kRowsAhead < job.rows) {
      const Rows all[] = {job.queries, job.keys, job.values, job.decays, job.strengths, job.output};
      WARMLM_UNROLL for (const Rows& rows : all) {
        if (rows.data) prefetch(row_of(rows) + kRowsAhead * rows.stride, rows.width);
      }
    }

    F32 value[Vectors];
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) value[v] =
        load(row_of(job.values) + v * kLanes, most(0, columns - v * kLanes));
    if (job.strengths.data) {
      F32 recalled[Vectors];
      recall<Vectors, DecayEach>(job.state, key, decay, size, recalled);
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) value[v] =
          (value[v] - recalled[v]) * splat(*row_of(job.strengths));
    }

    F32 output[Vectors] = {};
    const F32 common_decay = splat(*decay);
    float* state = job.state;
    const float* next_state = row + 1 == job.rows ? job.next_state : nullptr;
    for (int element = 0; element < size; ++element, state += Vectors * kLanes) {
      if (next_state) prefetch(next_state + element * Vectors * kLanes, Vectors * kLanes);
      const F32 kept = DecayEach ? splat(decay[element]) : common_decay;
      const F32 written = splat(key[element]);
      const F32 asked = splat(query[element]);
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        const F32 next = fma(written, value[v], load(state + v * kLanes) * kept);
        store(state + v * kLanes, next);
        output[v] = fma(asked, next, output[v]);
      }
    }
    if (!job.output.data) continue;
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v)
        store(row_of(job.output) + v * kLanes, output[v], most(0, columns - v * kLanes));
  }
}

void attend_linearly(const LinearAttentionJob& job) {
  with_count<kMaxStateVectors>(job.vectors, [&](auto vectors) {
    constexpr int kVectors = decltype(vectors)::value;
    if (job.decays.width > 1) return attend_linearly_over<kVectors, true>(job);
    attend_linearly_over<kVectors, false>(job);
  });
}

}  // namespace
