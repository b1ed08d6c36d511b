#include "matmul.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "../pool.h"
#include "../scratch.h"
#include "jobs.h"

namespace warmlm {
namespace {

// Input rows are taken in blocks that stay in cache while every panel passes over them.
constexpr size_t kInputBlockBytes = 1 << 20;

const void* quantize(const Weights& weights, Rows input, int rows, int tiles) {
  thread_local Scratch scratch;
  const Format& format = weights.format;
  const size_t block = format.group + sizeof(BlockTail), groups = format.columns / format.group;
  uint8_t* blocks = scratch.get<uint8_t>(rows * groups * block);
  parallel_for(tiles, size_t(rows) * format.columns / 4, [&](int tile) {
    const int first = int64_t(tile) * rows / tiles, end = int64_t(tile + 1) * rows / tiles;
    for (int row = first; row < end; ++row) {
      weights.tier.matmul->quantize_row(format, input[row],
                                        blocks + (first * groups + row - first) * block,
                                        (end - first) * block);
    }
  });
  return blocks;
}

void multiply_block(const Weights& weights, int matrix, Rows input, Rows output, int rows) {
  const MatmulKernels& tier = *weights.tier.matmul;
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

static void multiply(const Weights& weights, int matrix, const float* bias, Rows input, Rows output,
                     int rows) {
  const size_t row_bytes = weights.format.columns * (weights.format.bits ? 1 : sizeof(float));
  const int blocks = divide_up(rows, std::max<size_t>(48, kInputBlockBytes / row_bytes));
  for (int block = 0, first = 0; block < blocks; ++block) {
    const int end = int64_t(block + 1) * rows / blocks;
    multiply_block(weights, matrix, {input[first], input.stride, input.width},
                   {output[first], output.stride, output.width}, end - first);
    first = end;
  }
  for (int row = 0; bias && row < rows; ++row) {
    const float* own = bias + size_t(matrix) * weights.rows;
    weights.tier.combine(Arithmetic::add, output[row], own, output[row], weights.rows);
  }
}

void matmul(std::span<const Product> products, Rows input, int rows) {
  for (const Product& product : products) {
    multiply(*product.weights, 0, product.bias, input, product.output, rows);
  }
}

void routed_matmul(std::span<const Product> products, Rows experts, Rows input, int rows) {
  thread_local Scratch inputs, outputs;
  const int slots = experts.width;
  for (const Product& product : products) {
    const Weights& weights = *product.weights;
    const size_t step = input.width == weights.columns ? 0 : weights.columns;
    auto expert_of = [&](int at) {
      return std::clamp(((const int32_t*)experts[at / slots])[at % slots], 0, weights.count - 1);
    };
    std::vector<int> order(rows * slots);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, expert_of);
    for (size_t first = 0, end = 0; first < order.size(); first = end) {
      const int expert = expert_of(order[first]);
      while (end < order.size() && expert_of(order[end]) == expert) ++end;
      const size_t count = end - first;
      Rows x = {inputs.get<float>(count * weights.columns), size_t(weights.columns),
                weights.columns};
      Rows y = {outputs.get<float>(count * weights.rows), size_t(weights.rows), weights.rows};
      for (size_t i = 0; i < count; ++i) {
        const int at = order[first + i];
        std::copy_n(input[at / slots] + at % slots * step, x.width, x[i]);
      }
      multiply(weights, expert, product.bias, x, y, count);
      for (size_t i = 0; i < count; ++i) {
        const int at = order[first + i];
        std::copy_n(y[i], y.width, product.output[at / slots] + at % slots * y.width);
      }
    }
  }
}

void per_head_matmul(const Product& product, Rows input, int rows) {
  const Weights& weights = *product.weights;
  const size_t step = input.width == weights.columns ? 0 : weights.columns;
  for (int head = 0; head < weights.count; ++head) {
    multiply(weights, head, product.bias, {input.data + head * step, input.stride, weights.columns},
             {product.output.data + head * weights.rows, product.output.stride, weights.rows},
             rows);
  }
}

}  // namespace warmlm
