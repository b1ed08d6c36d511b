#include "ops.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "pool.h"

namespace warmlm {
namespace {

// Input rows are taken in blocks that stay in cache while every panel passes over them.
constexpr size_t kInputBlockBytes = 1 << 20;
constexpr int kQueriesATask = 24;

// Aligned memory that grows and is reused.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines + lines / 4);
    return (T*)lines_.data();
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> lines_;
};

int divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

const void* quantize(const Weights& weights, Rows input, int rows, int tiles) {
  thread_local Scratch scratch;
  const Format& format = weights.format;
  const size_t block = format.group + sizeof(BlockTail), groups = format.columns / format.group;
  uint8_t* blocks = scratch.get<uint8_t>(rows * groups * block);
  parallel_for(tiles, size_t(rows) * format.columns / 4, [&](int tile) {
    const int first = int64_t(tile) * rows / tiles, end = int64_t(tile + 1) * rows / tiles;
    for (int row = first; row < end; ++row) {
      weights.tier.quantize_row(format, input[row], blocks + (first * groups + row - first) * block,
                                (end - first) * block);
    }
  });
  return blocks;
}

void multiply_block(const Weights& weights, int matrix, Rows input, Rows output, int rows) {
  const Tier& tier = weights.tier;
  const Format& format = weights.format;
  const int tiles = divide_up(rows, tier.tile_rows(format, rows));
  const void* prepared = format.bits ? quantize(weights, input, rows, tiles) : input.data;
  parallel_for(weights.panels, weights.panels * format.panel_bytes / 8 * rows, [&](int panel) {
    thread_local Scratch scratch;
    const int first = panel * tier.panel_rows;
    tier.multiply_panel({&format, weights.panel(matrix, panel), prepared, input.stride, rows, tiles,
                         output.data + first, output.stride,
                         std::min(tier.panel_rows, weights.rows - first),
                         scratch.get<uint8_t>(size_t(tier.panel_rows) * format.columns)});
  });
}

}  // namespace

void matmul(const Weights& weights, int matrix, Rows input, Rows output, int rows) {
  const size_t row_bytes = weights.format.columns * (weights.format.bits ? 1 : sizeof(float));
  const int blocks = divide_up(rows, std::max<size_t>(48, kInputBlockBytes / row_bytes));
  for (int block = 0, first = 0; block < blocks; ++block) {
    const int end = int64_t(block + 1) * rows / blocks;
    multiply_block(weights, matrix, {input[first], input.stride, input.width},
                   {output[first], output.stride, output.width}, end - first);
    first = end;
  }
}

void routed_matmul(const Weights& weights, Rows matrices, Rows input, Rows output, int rows) {
  thread_local Scratch inputs, outputs;
  auto matrix_of = [&](int row) { return std::clamp(matrices.integer(row), 0, weights.count - 1); };
  std::vector<int> order(rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, matrix_of);
  for (int first = 0, end = 0; first < rows; first = end) {
    const int matrix = matrix_of(order[first]);
    while (end < rows && matrix_of(order[end]) == matrix) ++end;
    const size_t count = end - first;
    Rows x = {inputs.get<float>(count * input.width), size_t(input.width), input.width};
    Rows y = {outputs.get<float>(count * output.width), size_t(output.width), output.width};
    for (size_t i = 0; i < count; ++i) std::copy_n(input[order[first + i]], x.width, x[i]);
    matmul(weights, matrix, x, y, count);
    for (size_t i = 0; i < count; ++i) std::copy_n(y[i], y.width, output[order[first + i]]);
  }
}

void attention(const Tier& tier, std::span<Head> heads, float scale) {
  size_t queries = 0, work = 0;
  for (const Head& head : heads) {
    queries += head.queries.size();
    for (const Query& query : head.queries) work += size_t(query.end - query.first) * 32;
  }
  // Large tasks read the keys fewer times, but every thread needs one.
  const int size = std::clamp<int>(divide_up(queries, thread_count()), 1, kQueriesATask);
  std::vector<AttentionJob> jobs;
  for (Head& head : heads) {
    for (int first = 0, count = head.queries.size(); first < count; first += size) {
      jobs.push_back({head.kv, &head.queries[first], std::min(size, count - first), scale, {}, 0});
    }
  }
  parallel_for(jobs.size(), work, [&](int index) {
    thread_local Scratch scratch;
    AttentionJob job = jobs[index];
    const int keys = std::ranges::max(std::span(job.queries, job.count), {}, &Query::end).end;
    // An odd number of cache lines, so that the rows don't fall into the same cache sets.
    job.score_stride = (divide_up(keys + kScorePadding, 16) | 1) * 16;
    job.scores = scratch.get<float>(job.count * job.score_stride);
    tier.attend(job);
  });
}

}  // namespace warmlm
