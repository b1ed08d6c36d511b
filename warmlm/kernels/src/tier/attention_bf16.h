// Attention on AVX-512 BF16, whose dot product does twice the work of a multiply and add.
//
// Queries, keys, weights and values are rounded to bf16, as on a GPU, and sums are f32. Keys are
// taken in blocks, with a running softmax. Blocks start at fixed positions and no sum crosses
// queries, so a query's result does not depend on the others.
#pragma once

#include <initializer_list>

#include "attention.h"

#ifdef WARMLM_HAS_BF16_PAIRS

namespace {

constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
constexpr int kBlockVectors = kBf16KeyBlock / kLanes;

// Rounds two vectors, and pairs their lanes.
inline Pairs interleaved(F32 even, F32 odd) {
  constexpr I32 kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const I32 order = kLane | (kLane + kLanes) << 16;
  return (Pairs)_mm512_permutexvar_epi16((__m512i)order, (__m512i)to_pairs(even, odd));
}

// Four perfect shuffles transpose 16 vectors.
inline void transpose(Pairs (&rows)[kLanes]) {
  constexpr I32 kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  WARMLM_UNROLL for (int round = 0; round < 4; ++round) {
    Pairs mixed[kLanes];
    WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) {
      const I32 order = i % 2 ? kLow + kLanes / 2 : kLow;
      mixed[i] = (Pairs)_mm512_permutex2var_epi32((__m512i)rows[i / 2], (__m512i)order,
                                                  (__m512i)rows[i / 2 + kLanes / 2]);
    }
    WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

// Loads the elements from `start` on of a vector of `size`, with zeros past its end.
template <class T>
inline F32 load_within(const T* vector, int start, int size) {
  if (start + kLanes <= size) return load(vector + start);
  const __mmask64 bytes = (1ull << most(0, size - start) * sizeof(T)) - 1;
  const __m512i padded = _mm512_maskz_loadu_epi8(bytes, vector + start);
  return load((const T*)&padded);
}

template <class T>
inline Pairs load_pairs(const T* vector, int start, int size) {
  return to_pairs(load_within(vector, start, size), load_within(vector, start + kLanes, size));
}

inline int vectors_in(int size) { return (size + kLanes - 1) / kLanes; }
inline int pair_vectors_in(int size) { return (vectors_in(size) + 1) / 2; }

// A job's working memory. `attend_in_bf16` in ../attention.cpp bounds its size.
struct Workspace {
  int key_pairs;      // in a query or a key
  int value_vectors;  // in a value or an output
  Pairs* queries;     // [query][pair]
  Pairs* keys;        // [half of the block][pair][key]
  Pairs* values;      // [strip of columns][pair of keys][column]
  F32* scores;        // [query][key]; then the weights, as pairs
  F32* outputs;       // [query][column]
  F32* totals;        // [query]: of the weights so far, lane by lane
  float* maxima;      // [query]: the largest score so far
  float* rescales;    // [query]: what this block's maximum does to the earlier sums

  explicit Workspace(const AttentionJob& job)
      : key_pairs(kLanes *
                  (pair_vectors_in(job.kv.keys.size) + pair_vectors_in(job.kv.key_ends.size))),
        value_vectors(vectors_in(job.kv.values.size)) {
    const int strips = (value_vectors + kTileVectors - 1) / kTileVectors;
    queries = (Pairs*)job.scores;
    keys = queries + job.count * key_pairs / kLanes;
    values = keys + key_pairs * kBlockVectors;
    scores = (F32*)values + strips * kTileVectors * kBf16KeyBlock / 2;
    outputs = scores + job.count * kBlockVectors;
    totals = outputs + job.count * value_vectors;
    maxima = (float*)(totals + job.count);
    rescales = maxima + job.count;
  }
};

// Rounds and transposes one part of the keys, into the pairs from `first_pair` on.
template <class T>
void pack_keys(const HeadVectors& keys, Range block, int first_pair, const Workspace& work) {
  for (int group = 0; block.first + group * kLanes < block.end; ++group) {
    Pairs* out = work.keys + (group / kTileVectors * work.key_pairs + first_pair) * kTileVectors;
    for (int start = 0; start < keys.size; start += 2 * kLanes, out += kLanes * kTileVectors) {
      Pairs rows[kLanes];
      WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) {
        const int key = block.first + group * kLanes + i;
        rows[i] = load_pairs(vector_at<T>(keys, least(key, block.end - 1)), start, keys.size);
        prefetch(vector_at<T>(keys, key + 2 * kLanes) + start, 2 * kLanes);
      }
      transpose(rows);
      WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) out[i * kTileVectors + group % kTileVectors] =
          rows[i];
    }
  }
}

template <class T>
void pack_values(const HeadVectors& values, Range block, const Workspace& work) {
  for (int key = block.first; key < block.end; key += 2) {
    const T* even = vector_at<T>(values, key);
    const T* odd = vector_at<T>(values, least(key + 1, block.end - 1));  // past the end it weighs 0
    Pairs* out = work.values + (key - block.first) / 2 * kTileVectors;
    for (int ahead : {kKeysAhead, kKeysAhead + 1})
      prefetch(vector_at<T>(values, key + ahead), values.size);
    for (int v = 0; v < work.value_vectors; ++v) {
      out[v / kTileVectors * kTileVectors * kBf16KeyBlock / 2 + v % kTileVectors] = interleaved(
          load_within(even, v * kLanes, values.size), load_within(odd, v * kLanes, values.size));
    }
  }
}

// Adds `left` [row][pair] times `right` [pair][kTileVectors] to `sums`.
template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_pairs(const int32_t* left, int left_stride,
                                                  const Pairs* right, int pairs,
                                                  F32 (&sums)[Rows][Vectors]) {
  for (int pair = 0; pair < pairs; ++pair, right += kTileVectors) {
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const Pairs factor = splat_word(left + r * left_stride + pair);
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
          add_pairs(sums[r][v], factor, right[v]);
    }
  }
}

template <int Rows>
[[gnu::noinline]] void score_pairs(const Workspace& work, int row, int half) {
  F32 sums[Rows][kTileVectors] = {};
  multiply_pairs((const int32_t*)work.queries + row * work.key_pairs, work.key_pairs,
                 work.keys + half * work.key_pairs * kTileVectors, work.key_pairs, sums);
  F32* const scores = work.scores + row * kBlockVectors + half * kTileVectors;
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    WARMLM_UNROLL for (int v = 0; v < kTileVectors; ++v) scores[r * kBlockVectors + v] = sums[r][v];
  }
}

// Returns 2 to the power of x, for x <= 0, to 1e-4. It is exactly 1 at 0, and 0 below -100.
inline F32 coarse_exp2(F32 x) {
  const F32 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT);
  const F32 rest = x - whole;
  F32 series = splat(0.0096181f);
  constexpr float kTerms[] = {0.0555041f, 0.2402265f, 0.6931472f, 1};
  WARMLM_UNROLL for (float term : kTerms) series = fma(series, rest, splat(term));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ), series, whole);
}

// Turns a block's scores into weights, for a query that sees the first `visible` of its keys.
inline void weigh_block(const Workspace& work, int row, int visible, float scale) {
  constexpr I32 kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  F32* const stored = work.scores + row * kBlockVectors;
  F32 scores[kBlockVectors];
  F32 largest = splat(work.maxima[row]);
  WARMLM_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    scores[v] = stored[v] * splat(scale * 1.44269504f);
    if (visible < kBf16KeyBlock)
      scores[v] = kLane + v * kLanes < visible ? scores[v] : splat(-kInfinity);
    largest = max(largest, scores[v]);
  }
  const float maximum = max_of(largest);
  const F32 rescale = coarse_exp2(splat(work.maxima[row] - maximum));
  F32 total = work.totals[row] * rescale;
  WARMLM_UNROLL for (int v = 0; v < kBlockVectors; v += 2) {
    const F32 first = coarse_exp2(scores[v] - splat(maximum));
    const F32 second = coarse_exp2(scores[v + 1] - splat(maximum));
    total += first + second;
    stored[v / 2] = (F32)to_pairs(first, second);
  }
  work.totals[row] = total;
  work.maxima[row] = maximum;
  work.rescales[row] = rescale[0];
}

template <int Rows, int Vectors>
[[gnu::noinline]] void weigh_pairs(const Workspace& work, int row, int first_vector, int keys) {
  const int stride = work.value_vectors;
  F32* const outputs = work.outputs + row * stride + first_vector;
  F32 sums[Rows][Vectors];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        outputs[r * stride + v] * splat(work.rescales[row + r]);
  }
  multiply_pairs((const int32_t*)(work.scores + row * kBlockVectors), kBf16KeyBlock,
                 work.values + first_vector * kBf16KeyBlock / 2, (keys + 1) / 2, sums);
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) outputs[r * stride + v] = sums[r][v];
  }
}

// Calls `body(rows, first row, keys of the block that they see)` for each tile that sees any.
template <class Body>
inline void for_each_tile(const AttentionJob& job, Range queries, Range block, Body body) {
  for (int row = queries.first; row < queries.end; row += kTileRows) {
    const int rows = least(kTileRows, queries.end - row);
    const int keys = least(block.end, keys_seen(job.queries + row, rows).end) - block.first;
    if (keys > 0) with_count<kTileRows>(rows, [&](auto count) { body(count, row, keys); });
  }
}

void attend_to_block(const AttentionJob& job, Range queries, Range block, const Workspace& work) {
  for (int half = 0; half < kBlockVectors / kTileVectors; ++half) {
    for_each_tile(job, queries, block, [&](auto rows, int row, int keys) {
      if (keys > half * kTileVectors * kLanes) score_pairs<decltype(rows)::value>(work, row, half);
    });
  }
  for_each_tile(job, queries, block, [&](auto rows, int first, int) {
    for (int row = first; row < first + rows.value; ++row) {
      weigh_block(work, row, job.queries[row].end - block.first, job.scoring.scale);
    }
  });
  for (int first = 0; first < work.value_vectors; first += kTileVectors) {
    with_count<kTileVectors>(work.value_vectors - first, [&](auto vectors) {
      for_each_tile(job, queries, block, [&](auto rows, int row, int keys) {
        weigh_pairs<decltype(rows)::value, decltype(vectors)::value>(work, row, first, keys);
      });
    });
  }
}

void start_queries(const AttentionJob& job, const Workspace& work) {
  Pairs* next = work.queries;
  for (int row = 0; row < job.count; ++row) {
    const float* part = job.queries[row].query;
    for (int size : {job.kv.keys.size, job.kv.key_ends.size}) {
      for (int start = 0; start < size; start += 2 * kLanes)
        *next++ = load_pairs(part, start, size);
      part += size;
    }
    work.totals[row] = splat(0);
    work.maxima[row] = -3e38f;  // finite, so that a difference of two is a number
  }
  __builtin_memset(work.outputs, 0, job.count * work.value_vectors * sizeof(F32));
}

void finish_queries(const AttentionJob& job, const Workspace& work) {
  for (int row = 0; row < job.count; ++row) {
    const F32 inverse = splat(1 / sum_of(work.totals[row]));
    for (int v = 0; v < work.value_vectors; ++v) {
      store(job.queries[row].output + v * kLanes,
            work.outputs[row * work.value_vectors + v] * inverse, job.kv.values.size - v * kLanes);
    }
  }
}

void attend_in_bf16(const AttentionJob& job) {
  const Workspace work(job);
  const KeysAndValues& kv = job.kv;
  start_queries(job, work);
  for_each_part(job, [&](const AttentionJob& part, Range queries, Range keys) {
    for (int first = keys.first; first < keys.end; first += kBf16KeyBlock) {
      const Range block = {first, least(keys.end, first + kBf16KeyBlock)};
      with_type(kv.type, [&]<class T>(T) {
        const KeysAndValues keyed = with_keys_decoded(part, block.first, block.end).kv;
        pack_keys<T>(keyed.keys, block, 0, work);
        pack_keys<T>(keyed.key_ends, block, kLanes * pair_vectors_in(kv.keys.size), work);
        pack_values<T>(with_values_decoded(part, block.first, block.end).kv.values, block, work);
      });
      attend_to_block(job, queries, block, work);
    }
  });
  finish_queries(job, work);
}

}  // namespace

#else

namespace {
constexpr void (*attend_in_bf16)(const AttentionJob&) = nullptr;
}  // namespace

#endif
