// The operations that only a plan runs. Each comment ends with the inputs; [these] are optional.
#pragma once

#include <string>

#include "plan.h"

namespace warmlm {

// elementwise.cpp

// How a fused step reads an input. The output is cut into segments of equal length.
struct Access {
  std::vector<int> offsets;  // where each segment starts in the input
  bool repeats;              // whether one number serves a whole segment
};
// A function's operands index the step's inputs, followed by the results of the earlier calls.
struct Call {
  std::string function;
  std::vector<int> operands;
};
// Computes a chain of elementwise functions without writing out the values between them. Each run
// of `addends` segments is summed into one segment of the output. Inputs: one for each access.
RowOp fused_op(const Tier&, std::vector<Access>, const std::vector<Call>&, int addends);

// indexing.cpp

// Lays runs of the inputs' columns end to end. Inputs: any number.
RowOp copy_op(std::vector<Columns> runs);
// The table is [group][choices][width] and the indices are [group][any]. Inputs: table, indices.
RowOp take_op(int choices, int width);
// Copies x, which is [group][choices], and overwrites some of it. Inputs: x, indices, updates.
RowOp put_op(int choices);
// Gives the indices that sort each `size` numbers. If `kth` is not negative, they are only
// partitioned around that place. Inputs: x.
RowOp rank_op(int size, int kth);
// Gives a token's embedding from its span, from column `start` on, if it has one. Inputs: x.
RowOp substitute_op(int start);

// reductions.cpp

// Folds the middle axis of [any][size][inner] with an elementwise function. Inputs: x.
RowOp reduce_op(const Tier&, const std::string& function, int size, int inner);
// Takes the softmax of each `size` numbers. Inputs: x.
RowOp softmax_op(const Tier&, int size);

// products.cpp

// Where one layer's part of a shared product is. `bias` indexes the inputs, or is negative.
struct ProductPart {
  RowOp layer;
  int offset, width;
  int bias;
};
// Says whether `op` is a linear layer or a layer of experts, by the number of its inputs that come
// before the bias. It is 0 for anything else.
int product_inputs(const RowOp& op);
// Runs layers that share their input in one call. Inputs: x, [experts], the biases.
RowOp products_op(std::vector<ProductPart> parts);
// Returns the linear layers that `op` multiplies by, with no outputs. Experts are not among them.
std::vector<Product> dense_products_of(const RowOp& op);

// cached_attention.cpp

// Appends to a layer's KV cache. Inputs: keys, values.
RowOp store_op(const Tier&, int layer);
// A window of 0 is no window. In latent attention the cache's keys are also the values, and the
// cache's values are the ends of the keys. Inputs: queries, [sinks].
RowOp attend_op(const Tier&, int layer, int window, Scoring, bool latent);
// An encoder's attention: each token sees its whole span. Inputs: queries, keys, values.
RowOp attend_within_spans_op(const Tier&, int head_size);

}  // namespace warmlm
