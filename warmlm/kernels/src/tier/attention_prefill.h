// Attention for many queries that share a head, with a query in each lane.
//
// Both products are then plain multiplies and adds, with no shuffles, and a key or a value is
// converted to f32 once for all the queries. The bits are those of attention.h, since a token's
// result must not depend on its batch. That kernel spreads a sum over the lanes of a vector and
// then adds up the lanes. This one computes the same partial sums one after another.
#pragma once

#include "attention.h"

namespace {

#ifdef __aarch64__

constexpr auto attend_in_prefill = nullptr;  // its speed on Arm is not known

#else

// The sums of a tile stay in registers: these many keys, or elements of a value, for each query.
constexpr int kTileColumns = kLanes == 8 ? 4 : 8;
// `store_sums` adds each four lanes in this order, in pairs, and then pairs of pairs.
constexpr int kLaneOrder[4] = {0, 2, 1, 3};
constexpr int kMostSumLevels = 4;  // for 16 lanes

template <int Vectors>
class PrefillAttention {
 public:
  PrefillAttention(const AttentionJob& job, int sum_lanes)
      : job_(job),
        sum_lanes_(sum_lanes),
        query_size_(job.kv.keys.size + job.kv.key_ends.size),
        keys_(keys_seen(job.queries, job.count)),
        floats_(job.scores),
        queries_((Lanes*)(floats_ + kPrefillKeyBlock * kPrefillRowStride)),
        outputs_(queries_ + query_size_),
        scores_(outputs_ + job.kv.values.size) {}

  void run() {
    read_queries();
    for (int first = keys_.first; first < keys_.end; first += kPrefillKeyBlock) {
      score_block({first, least(keys_.end, first + kPrefillKeyBlock)});
    }
    exponentiate();
    __builtin_memset(outputs_, 0, job_.kv.values.size * sizeof(Lanes));
    for (int first = keys_.first; first < keys_.end; first += kPrefillKeyBlock) {
      weigh_block({first, least(keys_.end, first + kPrefillKeyBlock)});
    }
    write_outputs();
  }

 private:
  using Lanes = F32[Vectors];  // one number for each query
  using Tile = Lanes[kTileColumns];

  // Puts the queries' elements in the order in which the partial sums take them.
  void read_queries() {
    const int steps = query_size_ / sum_lanes_;
    __builtin_memset(queries_, 0, query_size_ * sizeof(Lanes));
    for (int index = 0; index < job_.count; ++index) {
      const Query& query = job_.queries[index];
      firsts_[index / kLanes][index % kLanes] = query.first;
      ends_[index / kLanes][index % kLanes] = query.end;
      largest_[index / kLanes][index % kLanes] = query.sink > -3e38f ? query.sink : -3e38f;
      for (int lane = 0; lane < sum_lanes_; ++lane) {
        for (int step = 0; step < steps; ++step) {
          ((float*)queries_[lane * steps + step])[index] = query.query[step * sum_lanes_ + lane];
        }
      }
    }
  }

  void write_outputs() const {
    for (int index = 0; index < job_.count; ++index) {
      float* output = job_.queries[index].output;
      for (int d = 0; d < job_.kv.values.size; ++d) output[d] = ((const float*)outputs_[d])[index];
    }
  }

  // Copies a block's vectors into the rows of `floats_`, from `column` on.
  void convert(const HeadVectors& vectors, Range block, int column) const {
    const int size = vectors.size;
    with_type(job_.kv.type, [&]<class T>(T) {
      float* row = floats_ + column;
      for (int key = block.first; key < block.end; ++key, row += kPrefillRowStride) {
        const T* vector = vector_at<T>(vectors, key);
        prefetch(vector_at<T>(vectors, key + kPrefillKeyBlock), size);
        for (int d = 0; d < size; d += kLanes) store(row + d, load(vector + d, size - d));
      }
    });
  }

  // Adds `steps` products of each query's number with each column's.
  template <int ColumnStride>
  [[gnu::always_inline]] static void add_products(const Lanes* by_query, const float* columns,
                                                  int step_stride, int steps, Tile& sums) {
    do {
      WARMLM_UNROLL for (int c = 0; c < kTileColumns; ++c) {
        const F32 column = splat(columns[c * ColumnStride]);
        WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[c][v] = fma((*by_query)[v], column, sums[c][v]);
        }
      }
      ++by_query;
      columns += step_stride;
    } while (--steps);
  }

  template <class Body>
  [[gnu::always_inline]] static void for_each_sum(Body body) {
    WARMLM_UNROLL for (int c = 0; c < kTileColumns; ++c) {
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) body(c, v);
    }
  }

  // Computes the dot products of all the queries with a tile of keys.
  [[gnu::noinline]] void dot_tile(const float* keys, Lanes* dots) const {
    const int steps = query_size_ / sum_lanes_;
    Tile waiting[kMostSumLevels];  // at each level of the tree, the first sum of a pair
    for (int index = 0; index < sum_lanes_; ++index) {
      const int lane = index / 4 * 4 + kLaneOrder[index % 4];
      Tile sums = {};
      add_products<kPrefillRowStride>(queries_ + lane * steps, keys + lane, sum_lanes_, steps,
                                      sums);
      int level = 0;
      for (; index >> level & 1; ++level) {
        for_each_sum([&](int c, int v) { sums[c][v] += waiting[level][c][v]; });
      }
      Lanes* out = index + 1 < sum_lanes_ ? waiting[level] : dots;
      for_each_sum([&](int c, int v) { out[c][v] = sums[c][v]; });
    }
  }

  // Stores the scores, with -inf for a key that a query does not see, and tracks the largest.
  void score_block(Range block) {
    const KeysAndValues kv = with_keys_decoded(job_, block.first, block.end).kv;
    convert(kv.keys, block, 0);
    if (kv.key_ends.size) convert(kv.key_ends, block, kv.keys.size);
    Lanes* const scores = scores_ + (block.first - keys_.first);
    const int count = block.end - block.first;
    for (int key = 0; key < count; key += kTileColumns) {
      dot_tile(floats_ + key * kPrefillRowStride, scores + key);
    }
    const Scoring scoring = job_.scoring;
    for (int v = 0; v < Vectors; ++v) {
      const I32 first = firsts_[v] - block.first;
      const I32 end = ends_[v] - block.first;
      F32 largest = largest_[v];
      for (int key = 0; key < count; ++key) {
        F32 score = scores[key][v] * splat(scoring.scale);
        if (scoring.cap) score = tanh(score) * splat(scoring.cap);
        score = first <= key ? score : splat(-kInfinity);
        score = end > key ? score : splat(-kInfinity);
        scores[key][v] = score;
        largest = max(largest, score);
      }
      largest_[v] = largest;
    }
  }

  // Turns the scores into weights, and finds what each query's must be scaled by to sum to one.
  void exponentiate() {
    const int last_lane = sum_lanes_ - 1;
    Lanes sums[kLanes] = {};
    for (int key = keys_.first; key < keys_.end; ++key) {
      Lanes& scores = scores_[key - keys_.first];
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) {
        scores[v] = exp(scores[v] - largest_[v]);
        sums[key & last_lane][v] += scores[v];
      }
    }
    for (int index = 0; index < job_.count; ++index) {
      const Query& query = job_.queries[index];
      F32 own = {};  // a query counts lanes from its own first key
      for (int lane = 0; lane < sum_lanes_; ++lane) {
        own[lane] = ((const float*)sums[(query.first + lane) & last_lane])[index];
      }
      const float shift = ((const float*)largest_)[index];
      const float total = sum_of(own) + exp(splat(query.sink - shift))[0];
      ((float*)inverses_)[index] = total == 0 ? 0 : 1 / total;
    }
  }

  [[gnu::noinline]] static void weigh_tile(const Lanes* weights, const float* values, int count,
                                           Lanes* outputs) {
    Tile sums;
    for_each_sum([&](int c, int v) { sums[c][v] = outputs[c][v]; });
    add_products<1>(weights, values, kPrefillRowStride, count, sums);
    for_each_sum([&](int c, int v) { outputs[c][v] = sums[c][v]; });
  }

  void weigh_block(Range block) {
    const HeadVectors values = with_values_decoded(job_, block.first, block.end).kv.values;
    convert(values, block, 0);
    Lanes* const weights = scores_ + (block.first - keys_.first);
    const int count = block.end - block.first;
    for (int key = 0; key < count; ++key) {
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) weights[key][v] *= inverses_[v];
    }
    for (int d = 0; d < values.size; d += kTileColumns) {
      weigh_tile(weights, floats_ + d, count, outputs_ + d);
    }
  }

  const AttentionJob& job_;
  const int sum_lanes_;
  const int query_size_;
  const Range keys_;
  float* const floats_;   // a block of keys or of values, a row for each
  Lanes* const queries_;  // by element
  Lanes* const outputs_;  // by element
  Lanes* const scores_;   // by key
  // A lane with no query sees no key.
  I32 firsts_[Vectors] = {};
  I32 ends_[Vectors] = {};
  Lanes largest_ = {};
  Lanes inverses_ = {};
};

void attend_in_prefill(const AttentionJob& job, int sum_lanes) {
  with_count<kPrefillVectors>((job.count + kLanes - 1) / kLanes, [&](auto vectors) {
    PrefillAttention<decltype(vectors)::value>(job, sum_lanes).run();
  });
}

#endif

}  // namespace
