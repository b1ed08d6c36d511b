// Attention for many queries that share a head, on AVX-512, with the bits that AVX2 gives.
//
// The kernel of attention.h spreads a sum over AVX2's eight lanes, and then adds up the lanes. This
// one has a query in each lane, and computes the same eight partial sums one after another.
#include "attention.h"

namespace {

// The sums of a tile stay in registers: these many keys, or elements of a value, for each query.
constexpr int kTileColumns = 8;
// AVX2's `store_sums` adds its lanes in this order: in pairs, and then in pairs of pairs.
constexpr int kSumOrder[kNarrowLanes] = {0, 2, 1, 3, 4, 6, 5, 7};
constexpr int kSumLevels = 3;

// Interleaving the two halves of a square four times transposes it.
inline void transpose(F32 (&rows)[kLanes]) {
  constexpr I32 kLow = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  constexpr int kHalf = kLanes / 2;
  WARMLM_UNROLL for (int round = 0; round < 4; ++round) {
    F32 mixed[kLanes];
    WARMLM_UNROLL for (int i = 0; i < kHalf; ++i) {
      mixed[2 * i] = _mm512_permutex2var_ps(rows[i], __m512i(kLow), rows[i + kHalf]);
      mixed[2 * i + 1] = _mm512_permutex2var_ps(rows[i], __m512i(kLow + kHalf), rows[i + kHalf]);
    }
    WARMLM_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = mixed[i];
  }
}

template <int Vectors>
class PrefillAttention {
 public:
  explicit PrefillAttention(const AttentionJob& job)
      : job_(job),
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

  // A lane with no query of its own repeats the last one.
  const Query& query_in(int v, int lane) const {
    return job_.queries[least(v * kLanes + lane, job_.count - 1)];
  }

  void read_queries() {
    for (int v = 0; v < Vectors; ++v) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const Query& query = query_in(v, lane);
        prefetch(query.query, query_size_);
        firsts_[v][lane] = query.first;
        ends_[v][lane] = query.end;
        sinks_[v][lane] = query.sink;
      }
      largest_[v] = max(splat(-3e38f), sinks_[v]);  // finite, for a query that sees nothing
      for (int start = 0; start < query_size_; start += kLanes) {
        F32 square[kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          square[lane] = load(query_in(v, lane).query + start, query_size_ - start);
        }
        transpose(square);
        for (int d = 0; d < least(kLanes, query_size_ - start); ++d) {
          queries_[start + d][v] = square[d];
        }
      }
    }
  }

  void write_outputs() const {
    const int size = job_.kv.values.size;
    for (int v = 0; v < Vectors; ++v) {
      for (int start = 0; start < size; start += kLanes) {
        F32 square[kLanes];
        for (int d = 0; d < kLanes; ++d) square[d] = outputs_[least(start + d, size - 1)][v];
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) {
          store(query_in(v, lane).output + start, square[lane], size - start);
        }
      }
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
  template <int QueryStep, int ColumnStep, int ColumnStride>
  [[gnu::always_inline]] static void add_products(const Lanes* by_query, const float* columns,
                                                  int steps, Tile& sums) {
    do {
      WARMLM_UNROLL for (int c = 0; c < kTileColumns; ++c) {
        const F32 column = splat(columns[c * ColumnStride]);
        WARMLM_UNROLL for (int v = 0; v < Vectors; ++v) {
          add_product(sums[c][v], (*by_query)[v], column);
        }
      }
      by_query += QueryStep;
      columns += ColumnStep;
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
    const int steps = query_size_ / kNarrowLanes;
    Tile waiting[kSumLevels];  // at each level of the tree, the first sum of a pair
    for (int index = 0; index < kNarrowLanes; ++index) {
      const int lane = kSumOrder[index];
      Tile sums = {};
      add_products<kNarrowLanes, kNarrowLanes, kPrefillRowStride>(queries_ + lane, keys + lane,
                                                                  steps, sums);
      int level = 0;
      for (; index >> level & 1; ++level) {
        for_each_sum([&](int c, int v) { sums[c][v] += waiting[level][c][v]; });
      }
      Lanes* out = index + 1 < kNarrowLanes ? waiting[level] : dots;
      for_each_sum([&](int c, int v) { out[c][v] = sums[c][v]; });
    }
  }

  // Stores the scores, with -inf for a key that a query does not see, and tracks the largest.
  void score_block(Range block) {
    const KeysAndValues& kv = job_.kv;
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
    for (int v = 0; v < Vectors; ++v) {
      const F32 shift = largest_[v];
      F32 sums[kNarrowLanes] = {};
      Lanes* scores = scores_;
      for (int key = keys_.first, end = keys_.end; key < end; ++key, ++scores) {
        F32& score = (*scores)[v];
        score = exp(score - shift);
        sums[unsigned(key) % kNarrowLanes] += score;
      }
      // A query counts lanes from its own first key, so there are eight ways to add them up.
      F32 total = {};
      for (int first = 0; first < kNarrowLanes; ++first) {
        auto pair = [&](int index) {
          return sums[(first + kSumOrder[index]) % kNarrowLanes] +
                 sums[(first + kSumOrder[index + 1]) % kNarrowLanes];
        };
        const F32 all = (pair(0) + pair(2)) + (pair(4) + pair(6));
        total = firsts_[v] % kNarrowLanes == first ? all : total;
      }
      total += exp(sinks_[v] - shift);
      inverses_[v] = total == 0 ? total : splat(1) / total;
    }
  }

  [[gnu::noinline]] static void weigh_tile(const Lanes* weights, const float* values, int count,
                                           Lanes* outputs) {
    Tile sums;
    for_each_sum([&](int c, int v) { sums[c][v] = outputs[c][v]; });
    add_products<1, kPrefillRowStride, 1>(weights, values, count, sums);
    for_each_sum([&](int c, int v) { outputs[c][v] = sums[c][v]; });
  }

  void weigh_block(Range block) {
    const HeadVectors& values = job_.kv.values;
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
  const int query_size_;
  const Range keys_;
  float* const floats_;   // a block of keys or of values, a row for each
  Lanes* const queries_;  // by element
  Lanes* const outputs_;  // by element
  Lanes* const scores_;   // by key
  I32 firsts_[Vectors];
  I32 ends_[Vectors];
  Lanes sinks_;
  Lanes largest_;
  Lanes inverses_;
};

}  // namespace

namespace warmlm {

void WARMLM_TABLE(const AttentionJob& job) {
  with_count<kPrefillVectors>((job.count + kLanes - 1) / kLanes, [&](auto vectors) {
    PrefillAttention<decltype(vectors)::value>(job).run();
  });
}

}  // namespace warmlm
