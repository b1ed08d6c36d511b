#include "ops.h"

#include <algorithm>

#include "../pool.h"

namespace warmlm {

void EmbeddingOp::operator()(const std::vector<Rows>& inputs, Rows output,
                             const Batch& batch) const {
  parallel_for(batch.rows, size_t(batch.rows) * output.width, [&](int row) {
    const int token = std::clamp(inputs[0].integer(row), 0, weights->rows - 1);
    weights->read_row(0, token, output[row]);
  });
}

void LinearOp::operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const {
  const Product product = {weights.get(), output, inputs.size() > 1 ? inputs[1].data : nullptr};
  matmul({&product, 1}, inputs[0], batch.rows);
}

void ExpertsOp::operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const {
  const Product product = {weights.get(), output, inputs.size() > 2 ? inputs[2].data : nullptr};
  routed_matmul({&product, 1}, inputs[1], inputs[0], batch.rows);
}

void RequestOp::operator()(const std::vector<Rows>& inputs, Rows, const Batch& batch) const {
  request_experts(*weights, inputs[0], batch.rows);
}

void PerHeadOp::operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const {
  per_head_matmul({weights.get(), output}, inputs[0], batch.rows);
}

void TransposedPerHeadOp::operator()(const std::vector<Rows>& inputs, Rows output,
                                     const Batch& batch) const {
  per_head_matmul({&weights->transposed(), output}, inputs[0], batch.rows);
}

}  // namespace warmlm
