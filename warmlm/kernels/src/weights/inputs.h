// A product's input vectors, in the form that its kernel reads.
#pragma once

#include <span>
#include <vector>

#include "../scratch.h"
#include "matmul.h"

namespace warmlm {

// One vector of a row of the output.
struct Slot {
  int row;
  int place;  // among the row's vectors
};

// Consecutive slots that one matrix multiplies.
struct Run {
  int matrix;
  int first;
  int count;
};

// Prepares each vector once for each kernel that the products use. The products must have the same
// principal directions. A thread may have only one of these at a time.
class PreparedInput {
 public:
  // `groups` has one run for each matrix in use.
  PreparedInput(std::span<const Product> products, std::span<const Slot> slots,
                std::span<const Run> groups, Rows input, int rows);

  // The groups, cut into runs that stay in the L2 cache while every panel passes over them.
  const std::vector<Run>& runs() const { return runs_; }

  // Returns a run's vectors as `PanelJob::input` has them. They may be written to `scratch`.
  const uint8_t* tiles_of(const Run&, const Kernel&, Scratch& scratch) const;

  // Returns how much of each principal direction was taken out of a slot's vector.
  const float* amounts_of(const Slot& slot) const {
    return amounts_ + index_of(slot) * principal_.count;
  }

 private:
  // All of the vectors, for one kernel.
  struct Form {
    const Kernel* kernel;
    int blocks;  // in a vector
    size_t vector_bytes;
    size_t offset;  // in `prepared_`
  };

  const Form* form_for(const Kernel&) const;
  void cut_into_runs(std::span<const Run> groups, size_t vector_bytes);
  void prepare(Rows input, int first, int end);
  static void interleave(const Form&, const uint8_t* vector, int row, int rows, uint8_t* tiles);

  size_t index_of(const Slot& slot) const {
    return size_t(slot.row) * row_vectors_ + (row_vectors_ == 1 ? 0 : slot.place);
  }

  const std::span<const Slot> slots_;
  const MatmulKernels& kernels_;
  const Principal& principal_;
  const int columns_;
  const int row_vectors_;  // in each row of the input
  // Whether the slots are the vectors, in order. They are then prepared straight into tiles.
  const bool in_order_;
  std::vector<Form> forms_;
  std::vector<Run> runs_;
  uint8_t* prepared_;
  float* amounts_;  // [vector][direction]
};

// Returns how many tiles a kernel makes of `rows` input vectors.
int tile_count(const Kernel&, int rows);

}  // namespace warmlm
