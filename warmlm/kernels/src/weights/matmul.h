// The matrix products, shared out over the threads. Knows nothing of MLX.
//
// A result depends only on its own input row and its matrix: never on the other rows, on the other
// products of the call, or on the number of threads.
#pragma once

#include <span>

#include "weights.h"

namespace warmlm {

// One layer's part in a call: output = input times the transpose of the weights, plus the bias.
struct Product {
  const Weights* weights;
  Rows output;
  const float* bias = nullptr;  // [matrix][output row]
};

// Multiplies one input by several layers, such as the query, key and value projections. That is
// quicker than a call for each, since the input is quantised once and the threads meet once.
void matmul(std::span<const Product> products, Rows input, int rows);

// Announces the next `matmul`, so that idle threads can start to read its weights. It needs only
// the products' `weights`.
void expect_matmul(std::span<const Product> products, int rows);

// Multiplies each row by the experts that it names. A row of `experts` has k 32-bit integers. A row
// of `input` has one vector for all k of them, or k vectors end to end. A row of each output gets k
// vectors end to end. Rows are grouped by expert, so each expert's weights are read once.
void routed_matmul(std::span<const Product> products, Rows experts, Rows input, int rows);

// Starts to read the experts that the rows name, for a layer whose experts are on disk.
void request_experts(const Weights& weights, Rows experts, int rows,
                     const std::vector<int>& guesses);

// Multiplies each head by its own matrix, as latent attention does. A row of `input` has one vector
// for all heads, or one for each. A row of the output gets one vector for each head.
void per_head_matmul(const Product& product, Rows input, int rows);

}  // namespace warmlm
