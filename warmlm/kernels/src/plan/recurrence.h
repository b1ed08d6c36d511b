// Layers that carry a state of fixed size from token to token. span.h says how tokens are undone.
#pragma once

#include "span.h"

namespace warmlm {

// A state is cut into parts that are independent of each other. A part is one thread's task.
struct StatePart {
  int index;
  float* data;
  const float* next = nullptr;  // the data of the thread's next task, to prefetch
};

struct Recurrence {
  int parts;
  int part_size;            // in floats
  std::vector<int> widths;  // of the inputs
  // Takes one part through `rows` tokens. If `output` has no data, only the state moves on.
  std::function<void(StatePart part, Inputs inputs, Rows output, int rows)> advance;

  size_t state_size() const { return size_t(parts) * part_size; }
  int journal_width() const;
  // Applies the first `rows` rows of a journal to a whole state.
  void apply(float* state, float* journal, int rows) const;
};

// A causal depthwise convolution. `weights` has each channel's taps and then its bias. Inputs: x.
Recurrence convolution(const Tier&, const std::vector<float>& weights, int taps, bool silu);

struct LinearAttentionShape {
  int heads;
  int key_heads;  // each serves `heads / key_heads` consecutive heads
  int key_size, value_size;
  int decays;  // for each head: 1, or `key_size`
  bool delta_rule;
};

// The gated delta rule, or Mamba 2. Inputs: queries, keys, values, decays, [strengths].
Recurrence linear_attention(const Tier&, LinearAttentionShape);

// Computes state = factor * state + addend, and outputs the state. Inputs: factor, addend.
Recurrence elementwise_scan(const Tier&, int size);

// Runs each sequence's rows on its state `Span::recurrent[slot]`.
RowOp recurrent_op(Recurrence, int slot);

}  // namespace warmlm
