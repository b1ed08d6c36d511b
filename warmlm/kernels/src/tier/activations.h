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

// Writes a group's scale and sum.
template <int Group>
inline void measure_group(const float* x, BlockTail& tail) {
  F32 largest = splat(1e-30f);
  F32 sum = splat(0);
  for (int i = 0; i < Group; i += kLanes) {
    largest = max(largest, abs(load(x + i)));
    sum += load(x + i);
  }
  tail = {max_of(largest) / 127, sum_of(sum), 0, 0};
}

// `Offset` is what has been added to the weights that `Dot` will be given.
template <int Group, class Dot, int Offset>
inline void round_group(const float* x, int8_t* codes, BlockTail& tail) {
  const F32 inverse = splat(1 / tail.scale);
  I32 totals = {};
  for (int i = 0; i < Group; i += kLanes) {
    const I32 rounded = nearest(load(x + i) * inverse);
    store(codes + i, rounded);
    totals += rounded;
  }
  const auto quad = fold<int32_t>(totals, [](auto a, auto b) { return a + b; });
  tail.start = Dot::start(-Offset * (quad[0] + quad[1]), -Offset * (quad[2] + quad[3]));
}

// Rounding a group needs its scale. With a pass for each, the CPU overlaps more groups.
template <int Group, class Dot, int Offset>
void quantize_row(const float* row, int columns, uint8_t* blocks) {
  struct Block {
    int8_t codes[Group];
    BlockTail tail;
  };
  Block* out = (Block*)blocks;
  const int groups = columns / Group;
  for (int g = 0; g < groups; ++g) measure_group<Group>(row + g * Group, out[g].tail);
  for (int g = 0; g < groups; ++g) {
    round_group<Group, Dot, Offset>(row + g * Group, out[g].codes, out[g].tail);
  }
}

}  // namespace
