// The matrix products and attention, shared out over the threads. Knows nothing of MLX.
#pragma once

#include <span>
#include <vector>

#include "weights.h"

namespace warmlm {

// Rows of 32-bit elements. A stride of zero gives every row the same values.
struct Rows {
  float* data;
  size_t stride;
  int width;

  float* operator[](size_t row) const { return data + row * stride; }
  int32_t integer(size_t row) const { return *(const int32_t*)(*this)[row]; }
};

// output = input times the transpose of one of the matrices in `weights`.
void matmul(const Weights& weights, int matrix, Rows input, Rows output, int rows);

// The same, where each row names its own matrix: a mixture of experts.
void routed_matmul(const Weights& weights, Rows matrices, Rows input, Rows output, int rows);

struct Head {
  KeysAndValues kv;
  std::vector<Query> queries;
};

void attention(const Tier& tier, std::span<Head> heads, float scale);

}  // namespace warmlm
