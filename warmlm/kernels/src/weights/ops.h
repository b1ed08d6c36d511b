// The layers that have weights, as row operations.
//
// Each is a named type, so that a plan can recognise it with `RowOp::target` and give layers that
// share an input to one call in matmul.h.
#pragma once

#include "../row_ops.h"
#include "matmul.h"

namespace warmlm {

// Inputs: a token id.
struct EmbeddingOp {
  std::shared_ptr<const Weights> weights;
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

// Inputs: x, and perhaps a bias.
struct LinearOp {
  std::shared_ptr<const Weights> weights;
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

// Inputs: x, the chosen experts, and perhaps every expert's bias end to end.
struct ExpertsOp {
  std::shared_ptr<const Weights> weights;
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

// Inputs: the chosen experts, and perhaps the router's input. It starts to read them from disk, and
// has no result. A layer changes its input little, so the next router's choice for it is a guess.
struct RequestOp {
  std::shared_ptr<const Weights> weights;
  std::shared_ptr<const Weights> next_router = nullptr;
  std::vector<float> next_bias = {};
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

// Inputs: x.
struct PerHeadOp {
  std::shared_ptr<const Weights> weights;
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

// Inputs: x, which has a value for each of a matrix's rows. Only the graph path's prefill needs it.
struct TransposedPerHeadOp {
  std::shared_ptr<const Weights> weights;
  void operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const;
};

}  // namespace warmlm
