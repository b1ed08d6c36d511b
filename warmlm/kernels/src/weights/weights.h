// A layer's weights, repacked into the panels of jobs.h.
#pragma once

#include <memory>

#include "../tier.h"
#include "jobs.h"

namespace warmlm {

// Row-major weights as MLX holds them: `count` matrices of `rows` by `columns`.
struct Source {
  const void* weights;
  const void *scales, *biases;  // null for floats
  int bits, group;              // 0 for floats
  Float type;
  int count, rows, columns;
};

class Weights {
 public:
  Weights(const Tier& tier, const Source& source);

  const uint8_t* panel(int matrix, int index) const {
    return data_.get() + (size_t(matrix) * panels + index) * format.panel_bytes;
  }
  size_t bytes() const { return size_t(count) * panels * format.panel_bytes; }

  // One row of the first matrix, as floats: an embedding.
  void read_row(int row, float* out) const;

  const Tier& tier;
  const Format format;
  const int count, rows, columns, panels;

 private:
  std::shared_ptr<uint8_t> data_;
};

}  // namespace warmlm
