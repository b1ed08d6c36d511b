// Operations that treat each token's row alike. MLX runs these one at a time (primitives.h), and
// a plan runs a whole model's worth (plan/plan.h), with the same result.
#pragma once

#include <algorithm>
#include <functional>
#include <string_view>
#include <vector>

#include "pool.h"
#include "tier.h"

namespace warmlm {

struct Token;

struct Batch {
  int rows;
  const Token* tokens;  // null outside a plan
};

using Inputs = const std::vector<Rows>&;
using RowOp = std::function<void(Inputs inputs, Rows output, const Batch&)>;

// Calls `body(row)` for each row, on all threads if rows of `width` numbers are worth that.
template <class Body>
void for_each_row(const Batch& batch, int width, const Body& body) {
  const int run = std::max(1, 8192 / width);
  parallel_for(divide_up(batch.rows, run), size_t(batch.rows) * width / 8, [&](int task) {
    for (int row = task * run; row < std::min(batch.rows, (task + 1) * run); ++row) body(row);
  });
}

// Finds a function of tier/elementwise.h, or throws `invalid_argument`.
ElementwiseFunction elementwise_function(const Tier&, std::string_view name);

// Each comment lists the operation's inputs. Those in brackets are optional.
RowOp rms_norm_op(const Tier&, int size, float eps);    // x, [weight]
RowOp layer_norm_op(const Tier&, int size, float eps);  // x, weight, [bias]
RowOp function_op(ElementwiseFunction);                 // the function's operands
RowOp rope_op(const Tier&, Rotation, float scale);      // x, position, frequencies

}  // namespace warmlm
