#include "ops.h"

#include <algorithm>
#include <cmath>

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
  constexpr int kMostGuessedRows = 8;
  std::vector<int> guesses;
  if (next_router && batch.rows <= kMostGuessedRows) {
    const int count = next_router->rows;
    std::vector<float> scores(size_t(batch.rows) * count);
    const Rows by_row = {scores.data(), size_t(count), count};
    const Product product = {next_router.get(), by_row,
                             next_bias.empty() ? nullptr : next_bias.data()};
    matmul({&product, 1}, inputs[1], batch.rows);
    // The last quarter of a choice is too often wrong to be worth reading.
    for (int rank = 0; rank < divide_up(3 * inputs[0].width, 4); ++rank) {
      for (int row = 0; row < batch.rows; ++row) {
        float* best = std::max_element(by_row[row], by_row[row] + count);
        guesses.push_back(best - by_row[row]);
        *best = -INFINITY;
      }
    }
  }
  request_experts(*weights, inputs[0], batch.rows, guesses);
}

void PerHeadOp::operator()(const std::vector<Rows>& inputs, Rows output, const Batch& batch) const {
  per_head_matmul({weights.get(), output}, inputs[0], batch.rows);
}

void TransposedPerHeadOp::operator()(const std::vector<Rows>& inputs, Rows output,
                                     const Batch& batch) const {
  per_head_matmul({&weights->transposed(), output}, inputs[0], batch.rows);
}

}  // namespace warmlm
