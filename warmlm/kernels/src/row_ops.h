// Operations that treat each token's row alike. MLX runs them one at a time (primitives.h), and
// a plan runs a whole model's worth (plan.h), with the same result.
#pragma once

#include <functional>

#include "attention.h"

namespace warmlm {

// One layer's keys and values for one sequence: f16, [head][slot][size].
struct LayerCache {
  uint16_t *keys, *values;
  int heads, slots, key_size, value_size;
  int base;  // the position in slot 0
};

struct Token {
  int position;
  const LayerCache* layers;  // of its sequence
  const float* given;        // if not null, stands in place of its embedding
};

struct Batch {
  int rows;
  const Token* tokens;  // null outside a plan
};

using RowOp = std::function<void(const std::vector<Rows>& inputs, Rows output, const Batch&)>;

// Each comment lists the operation's inputs. Those in brackets are optional.
RowOp rms_norm_op(const Tier&, int size, float eps);  // x, [weight]
RowOp layer_norm_op(const Tier&, float eps);          // x, weight, [bias]
RowOp activation_op(const Tier&, Activation);         // gate, [factor]
RowOp arithmetic_op(const Tier&, Arithmetic);         // a, b
RowOp rope_op(const Tier&, Rotation, float scale);    // x, position, frequencies
RowOp join_op();                                      // any number, laid end to end
RowOp substitute_op();                                // embedding
RowOp store_op(const Tier&, int layer);               // keys, values
// The result of the layer's store, queries, [sinks]. A window of 0 is no window.
RowOp attend_op(const Tier&, int layer, int window, float scale);

}  // namespace warmlm
