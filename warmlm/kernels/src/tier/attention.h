// Attention for queries that share a head: scores, a whole softmax, then the weighted values.
//
// A query's arithmetic depends only on the keys that it sees. Neighbours in its tile add keys of
// weight zero, which change nothing, and its softmax counts lanes from its own first key.
#pragma once

#include "../row_jobs.h"
#include "functions.h"
#include "quantized_kv.h"
#include "row_prefetch.h"

namespace {

constexpr int kQueryTile = kLanes == 8 ? 3 : 6;  // AVX2 has 16 registers, and the others 32
constexpr int kKeyTile = 4;
constexpr int kValueVectors = 4;
constexpr int kKeyBlock = 96;  // keys that stay in L1 while every tile of queries passes over them
constexpr int kKeysAhead = 16;
// One tile of queries decodes so few quantised keys at once that memory is never left idle.
constexpr int kDecodedKeyBlock = 16;

template <class T>
constexpr bool kIsCoded = __is_same(T, Coded);

struct Range {
  int first, end;
};

inline Range overlap(Range a, Range b) { return {most(a.first, b.first), least(a.end, b.end)}; }

inline Range keys_seen(const Query* queries, int count) {
  Range range = {queries[0].first, queries[0].end};
  for (int i = 1; i < count; ++i) {
    range = {least(range.first, queries[i].first), most(range.end, queries[i].end)};
  }
  return range;
}

template <class T>
inline const T* vector_at(const HeadVectors& vectors, int position) {
  return (const T*)((const uint8_t*)vectors.data + position * vectors.stride);
}

// The elements of a vector that are left after its whole registers. They are loaded with the
// elements before them, which are then masked: that is far quicker than a copy of the few.
class Tail {
 public:
  explicit Tail(int size) : size_(size) {
    WARMLM_UNROLL for (int lane = 0; lane < kLanes; ++lane) own_[lane] =
        -(lane >= kLanes - size % kLanes);
  }

  template <class T>
  F32 of(const T* vector) const {
    if (size_ < kLanes) return load(vector, size_);
    return (F32)((I32)load(vector + size_ - kLanes) & own_);
  }

  void set(float* vector, F32 x) const {
    if (size_ < kLanes) return store(vector, x, size_);
    float* last = vector + size_ - kLanes;
    store(last, own_ ? x : load(last));
  }

 private:
  int size_;
  I32 own_;
};

// Adds the products of a tile of queries, from element `start` on, with the keys from `key` on.
template <class T, int Rows, int Size>
[[gnu::always_inline]] inline void add_products(const float* const* queries, int start,
                                                const HeadVectors& keys, int key, int end,
                                                bool prefetches, F32 (&sums)[Rows][kKeyTile]) {
  const int size = Size ? Size : keys.size;
  const T* rows[kKeyTile];
  WARMLM_UNROLL for (int k = 0; k < kKeyTile; ++k) {
    rows[k] = vector_at<T>(keys, least(key + k, end - 1));
    if (prefetches)
      prefetch(vector_at<T>(keys, key + k + kKeysAhead * (kIsCoded<T> ? 2 : 1)), size);
  }
  auto add = [&](auto part_of) __attribute__((always_inline)) {
    F32 query[Rows];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) query[r] = part_of(queries[r] + start);
    WARMLM_UNROLL for (int k = 0; k < kKeyTile; ++k) {
      const F32 part = part_of(rows[k]);
      WARMLM_UNROLL for (int r = 0; r < Rows; ++r) sums[r][k] = fma(query[r], part, sums[r][k]);
    }
  };
  constexpr int kStep = kIsCoded<T> ? 64 : kLanes;  // a group's scale is read once
  for (int d = 0; d + kStep <= size; d += kStep) {
    WARMLM_UNROLL for (int more = 0; more < kStep; more += kLanes) {
      add([=](auto* vector) { return load_part(vector, d, more); });
    }
  }
  if constexpr (Size == 0 && !kIsCoded<T>) {
    if (size % kLanes) add([tail = Tail(size)](auto* vector) { return tail.of(vector); });
  }
}

// Size is the head size, or 0 for any. At 64 the loop is so short that its overhead shows.
template <class T, int Rows, int Size>
[[gnu::noinline]] void score_tile(const AttentionJob& job, int row, Range keys) {
  const KeysAndValues kv = job.kv;
  const size_t score_stride = job.score_stride;
  float* const scores = job.scores + row * score_stride;
  const float* queries[Rows];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) queries[r] = job.queries[row + r].query;
  for (int key = keys.first; key < keys.end; key += kKeyTile) {
    F32 sums[Rows][kKeyTile] = {};
    add_products<T, Rows, Size>(queries, 0, kv.keys, key, keys.end, row == 0, sums);
    if (Size == 0 && kv.key_ends.size) {
      add_products<T, Rows, 0>(queries, kv.keys.size, kv.key_ends, key, keys.end, row == 0, sums);
    }
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      store_sums(scores + r * score_stride + key, sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
    }
  }
}

// Turns one query's scores into weights that sum to one, and zeroes the rest of `all`.
void weigh_scores(const Query& query, Scoring scoring, float* scores, Range all) {
  const int first = query.first, end = query.end;
  float scale = scoring.scale;
  if (scoring.cap) {
    for (int key = first; key < end; key += kLanes) {
      store(scores + key, tanh(load(scores + key) * splat(scale)));
    }
    scale = scoring.cap;
  }
  if (query.allowed || query.score_bias) {
    for (int key = first; key < end; ++key) {
      float score = scores[key] * scale + (query.score_bias ? query.score_bias[key] : 0);
      scores[key] = query.allowed && !query.allowed[key] ? -kInfinity : score;
    }
    scale = 1;
  }
  store(scores + end, splat(-kInfinity));
  F32 largest = splat(-3e38f);  // finite, so that a query that sees nothing gives zeros
  for (int key = first; key < end; key += kLanes) {
    largest = max(largest, load(scores + key) * splat(scale));
  }
  const F32 shift = splat(max_of(max(largest, splat(query.sink))));
  F32 sum = splat(0);
  for (int key = first; key < end; key += kLanes) {
    F32 weights = exp(load(scores + key) * splat(scale) - shift);
    store(scores + key, weights);
    sum += weights;
  }
  const float total = sum_of(sum) + exp(splat(query.sink) - shift)[0];
  const F32 inverse = splat(total == 0 ? 0 : 1 / total);
  for (int key = first; key < end; key += kLanes) store(scores + key, load(scores + key) * inverse);
  for (int key = all.first; key < first; ++key) scores[key] = 0;
  for (int key = end; key < all.end; ++key) scores[key] = 0;
}

// Adds weighted values to the outputs, from `column` on. If `Partial`, those are their tails.
template <class T, int Rows, int Vectors, bool Partial = false>
[[gnu::noinline]] void weigh_tile(const AttentionJob& job, int row, Range keys, int column) {
  const HeadVectors values = job.kv.values;
  const Tail tail(values.size);
  auto part_of = [&](auto* vector, int v) {
    if constexpr (Partial) return tail.of(vector);
    return load_part(vector, column, v * kLanes);
  };
  const size_t score_stride = job.score_stride;
  const float* scores = job.scores + row * score_stride;
  F32 sums[Rows][Vectors];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] =
        part_of(job.queries[row + r].output, v);
  }
  const uint8_t* vector = vector_at<uint8_t>(values, keys.first);
  const size_t ahead = kKeyBlock * values.stride;
  for (int key = keys.first; key < keys.end; ++key, vector += values.stride) {
    if (row == 0) prefetch((const T*)(vector + ahead) + column, Vectors * kLanes);
    F32 weights[Rows];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) weights[r] = splat(scores[r * score_stride + key]);
    WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) {
      const F32 part = part_of((const T*)vector, v);
      WARMLM_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = fma(weights[r], part, sums[r][v]);
    }
  }
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    float* output = job.queries[row + r].output;
    if constexpr (Partial) {
      tail.set(output, sums[r][0]);
    } else {
      WARMLM_UNROLL for (int v = 0; v < Vectors; ++v)
          store(output + column + v * kLanes, sums[r][v]);
    }
  }
}

// Calls `body(job, queries, keys)` for the keys that all queries share, and then for each branch's.
template <class Body>
inline void for_each_part(const AttentionJob& job, Body body) {
  AttentionJob part = job;
  for (int index = -1; index < job.branch_count; ++index) {
    Range queries = {0, job.count};
    Range keys = {0, job.fork};
    if (index >= 0) {
      const Branch& branch = job.branches[index];
      part.kv.keys.data = branch.keys;
      part.kv.values.data = branch.values;
      part.kv.key_ends.data = branch.key_ends;
      queries = {branch.first_query, branch.end_query};
      keys = {job.fork, INT32_MAX};
    }
    const Range seen = keys_seen(job.queries + queries.first, queries.end - queries.first);
    body(part, queries, overlap(keys, seen));
  }
}

// Calls `body(job, rows, first row, keys)` for each tile of queries, one block of keys after
// another. `readable` gives the job for a block.
template <class Readable, class Body>
inline void for_each_block(const AttentionJob& job, Readable readable, Body body) {
  const int size = job.kv.keys.bits && job.count <= kQueryTile ? kDecodedKeyBlock : kKeyBlock;
  for_each_part(job, [&](const AttentionJob& part, Range queries, Range all) {
    for (int first = all.first; first < all.end; first += size) {
      const Range block = {first, least(all.end, first + size)};
      const AttentionJob block_job = readable(part, block.first, block.end);
      for (int row = queries.first; row < queries.end; row += kQueryTile) {
        const int rows = least(kQueryTile, queries.end - row);
        const Range keys = overlap(block, keys_seen(job.queries + row, rows));
        if (keys.first >= keys.end) continue;
        with_count<kQueryTile>(rows, [&](auto count) { body(block_job, count, row, keys); });
      }
    }
  });
}

template <class T>
void attend_over(const AttentionJob& job) {
  for (Query* query = job.queries; query < job.queries + job.count; ++query) {
    __builtin_memset(query->output, 0, job.kv.values.size * sizeof(float));
    if (!query->allowed) continue;
    // A mask that describes a sliding window must give the same bits as the window itself.
    while (query->first < query->end && !query->allowed[query->first]) ++query->first;
    while (query->first < query->end && !query->allowed[query->end - 1]) --query->end;
  }
  for_each_block(job, with_keys_decoded, [](auto& job, auto rows, int row, Range keys) {
    constexpr int kRows = decltype(rows)::value;
    const bool short_keys = job.kv.keys.size == 64 && !job.kv.key_ends.size;
    (short_keys ? score_tile<T, kRows, 64> : score_tile<T, kRows, 0>)(job, row, keys);
  });
  const Range all = keys_seen(job.queries, job.count);
  for (int row = 0; row < job.count; ++row) {
    weigh_scores(job.queries[row], job.scoring, job.scores + row * job.score_stride, all);
  }
  for_each_block(job, with_values_decoded, [](auto& job, auto rows, int row, Range keys) {
    constexpr int kRows = decltype(rows)::value;
    const int whole = job.kv.values.size / kLanes * kLanes;
    int column = 0;
    if constexpr (kRows == 1 && kLanes == 8) {  // one query leaves registers for twice the columns
      for (; column + 64 <= whole; column += 64) weigh_tile<T, 1, 8>(job, row, keys, column);
    }
    for (; column < whole; column += kValueVectors * kLanes) {
      with_count<kValueVectors>((whole - column) / kLanes, [&](auto vectors) {
        weigh_tile<T, kRows, decltype(vectors)::value>(job, row, keys, column);
      });
    }
    if constexpr (!kIsCoded<T>) {
      if (whole < job.kv.values.size) weigh_tile<T, kRows, 1, true>(job, row, keys, whole);
    }
  });
}

void attend(const AttentionJob& job) {
  const KeysAndValues& kv = job.kv;
  // One tile of queries reads each code once, so a decoded copy would only cost time.
  if (job.count <= kQueryTile && is_coded(kv.keys) && is_coded(kv.values) && !kv.key_ends.size) {
    AttentionJob in_place = job;
    in_place.kv.keys.bits = 0;
    in_place.kv.values.bits = 0;
    return attend_over<Coded>(in_place);
  }
  with_type(job.kv.type, [&]<class T>(T) { attend_over<T>(job); });
}

}  // namespace
