// Quantises activations to int8, with a scale for each group of columns.
#pragma once

#include "vector.h"

namespace {

// Follows the int8 codes of each group of quantised activations.
struct BlockTail {
  float scale;
  float sum;      // of the values before rounding
  int32_t start;  // the dot product's initial value, which centres the weights' codes on zero
  int32_t unused;
};

// `Offset` is what has been added to the weights that `Dot` will be given.
template <int Group, class Dot, int Offset>
void quantize_row(const float* row, int columns, uint8_t* blocks) {
  for (const float* x = row; x < row + columns; x += Group, blocks += Group + sizeof(BlockTail)) {
    F32 largest = splat(1e-30f);
    F32 sum = splat(0);
    for (int i = 0; i < Group; i += kLanes) {
      largest = max(largest, abs(load(x + i)));
      sum = accumulate(sum, load(x + i));
    }
    const float scale = max_of(largest) / 127;
    const F32 inverse = splat(1 / scale);
    I32 totals = {};
    for (int i = 0; i < Group; i += kLanes) {
      const I32 codes = nearest(load(x + i) * inverse);
      store((int8_t*)blocks + i, codes);
      totals += codes;
    }
    const auto quad = fold<int32_t>(totals, [](auto a, auto b) { return a + b; });
    const int32_t start = Dot::start(-Offset * (quad[0] + quad[1]), -Offset * (quad[2] + quad[3]));
    const BlockTail tail = {scale, sum_of(sum), start, 0};
    __builtin_memcpy(blocks + Group, &tail, sizeof tail);
  }
}

}  // namespace
