// Attention with both of its products in int16, for queries that all see every key.
//
// word_matmul.h describes the rounding. Here a panel holds queries, one in each lane. The keys pass
// over it, and give the scores. The weights then become the panel, and the values' columns pass.
#pragma once

#include "../row_jobs.h"
#include "functions.h"
#include "word_matmul.h"

namespace {

// Vectors of int16, each with its scale.
struct WordRows {
  int count;
  int pairs;   // in each row
  int stride;  // in pairs
  int32_t* words;
  float* scales;
};

class WordAttention {
 public:
  // `attend_in_int16` in ../attention.cpp bounds the working memory that this takes.
  explicit WordAttention(const AttentionJob& job)
      : job_(job),
        free_(job.scores),
        keys_(new_rows(job.queries[0].end, job.kv.keys.size)),
        values_(new_rows(job.kv.values.size, keys_.count)),
        floats_((Lanes*)take(2 * most(keys_.pairs, values_.pairs) * kPanelRows)),
        outputs_((Lanes*)take(values_.count * kPanelRows)) {}

  void run() {
    round_keys();
    round_values();
    for (int first = 0; first < job_.count; first += kPanelRows) {
      const int count = least(kPanelRows, job_.count - first);
      read_queries(job_.queries + first, count);
      multiply(round_floats(keys_.pairs, job_.kv.keys.size), keys_, floats_);
      multiply(softmax(), values_, outputs_);
      write_outputs(job_.queries + first, count);
    }
  }

 private:
  using Lanes = F32[kPanelVectors];  // one number for each query

  static const float* vector_at(const HeadVectors& vectors, int position) {
    return (const float*)((const uint8_t*)vectors.data + position * vectors.stride);
  }

  float* take(size_t floats) {
    float* start = free_;
    free_ += (floats + kLanes - 1) / kLanes * kLanes;
    return start;
  }

  WordRows new_rows(int count, int size) {
    // An odd number of cache lines, so that a tile's rows don't fall into the same cache sets.
    const int stride = ((size + kFloatGroup - 1) / kFloatGroup | 1) * kWordPairs;
    return {count, (size + 1) / 2, stride, (int32_t*)take(size_t(count) * stride), take(count)};
  }

  void round_keys() {
    for (int key = 0; key < keys_.count; ++key) {
      auto* codes = (int16_t*)(keys_.words + size_t(key) * keys_.stride);
      keys_.scales[key] = round_to_words(vector_at(job_.kv.keys, key), job_.kv.keys.size, codes);
    }
  }

  // Each column of the values becomes a row.
  void round_values() {
    for (int first = 0; first < values_.count; first += kLanes) {
      const int columns = least(kLanes, values_.count - first);
      auto part_of = [&](int key) {
        return key < keys_.count ? load(vector_at(job_.kv.values, key) + first, columns) : splat(0);
      };
      F32 squares = splat(0);
      for (int key = 0; key < keys_.count; ++key) squares += part_of(key) * part_of(key);
      const F32 scales = scales_for(squares);
      store(values_.scales + first, scales, columns);
      const F32 inverses = splat(1) / scales;
      int32_t* words = values_.words + size_t(first) * values_.stride;
      for (int pair = 0; pair < values_.pairs; ++pair) {
        const I32 both = paired(part_of(2 * pair) * inverses, part_of(2 * pair + 1) * inverses);
        for (int i = 0; i < columns; ++i) words[i * values_.stride + pair] = both[i];
      }
    }
  }

  // A lane with no query of its own repeats the last one.
  void read_queries(const Query* queries, int count) {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const float* query = queries[least(lane, count - 1)].query;
      for (int d = 0; d < job_.kv.keys.size; ++d) ((float*)floats_[d])[lane] = query[d];
    }
  }

  void write_outputs(const Query* queries, int count) const {
    for (int lane = 0; lane < count; ++lane) {
      for (int d = 0; d < values_.count; ++d) queries[lane].output[d] = ((float*)outputs_[d])[lane];
    }
  }

  // Rounds the first `size` of `floats_` into a panel.
  WordPanel round_floats(int pairs, int size) {
    if (size % 2) __builtin_memset(floats_[size], 0, sizeof(Lanes));
    return round_panel(panel_, [&, floats = floats_](auto body) {
      for (int pair = 0; pair < pairs; ++pair) {
        WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          body(pair, v, floats[2 * pair][v], floats[2 * pair + 1][v]);
        }
      }
    });
  }

  // Turns the scores in `floats_` into a panel of weights that sum to one.
  WordPanel softmax() {
    const F32 scale = splat(job_.scoring.scale);
    const int count = keys_.count;
    Lanes* const scores = floats_;
    Lanes largest;
    Lanes totals = {};
    for (F32& lanes : largest) lanes = splat(-kInfinity);
    for (int key = 0; key < count; ++key) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        largest[v] = max(largest[v], scores[key][v] * scale);
      }
    }
    for (int key = 0; key < count; ++key) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        // The floor keeps a weight's square from being a denormal, which is slow.
        scores[key][v] = exp(max(splat(-40), scores[key][v] * scale - largest[v]));
        totals[v] += scores[key][v];
      }
    }
    WordPanel weights = round_floats(values_.pairs, count);
    for (int v = 0; v < kPanelVectors; ++v) weights.scales[v] /= totals[v];
    return weights;
  }

  template <int Rows>
  [[gnu::noinline]] static void multiply_tile(const WordPanel& panel, const WordRows& rows,
                                              int first, Lanes* results) {
    I32 dots[Rows][kPanelVectors] = {};
    const int32_t* words = rows.words + size_t(first) * rows.stride;
    add_word_tile(panel.pairs, words, rows.stride, rows.pairs, dots);
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const F32 scale = splat(rows.scales[first + r]);
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        results[first + r][v] = to_floats(dots[r][v]) * panel.scales[v] * scale;
      }
    }
  }

  static void multiply(const WordPanel& panel, const WordRows& rows, Lanes* results) {
    for (int first = 0; first < rows.count; first += kWordRows) {
      with_count<kWordRows>(rows.count - first, [&](auto height) {
        multiply_tile<decltype(height)::value>(panel, rows, first, results);
      });
    }
  }

  const AttentionJob& job_;
  float* free_;  // the rest of the working memory
  const WordRows keys_;
  const WordRows values_;
  Lanes* const floats_;  // the queries by element, and then the scores by key
  Lanes* const outputs_;
  void* const panel_ = take(most(keys_.pairs, values_.pairs) * kPanelRows);
};

void attend_in_words(const AttentionJob& job) { WordAttention(job).run(); }

}  // namespace
