// Replays a model's pass over one token for any number of rows. kernels/plan/ makes the steps.
//
// Every step treats rows alike, and a step that has a cache reads each row's own. So one replay
// serves prefill, a batch and drafts together, with no Python and no MLX scheduler between the
// steps, and gives each row the bits that it would get alone.
#pragma once

#include <memory>

#include "../weights/matmul.h"
#include "span.h"

namespace warmlm {

// Holds one row for each token. Buffer 0 has the `TokenInput`s, and the last step's is the logits.
struct Buffer {
  int width;
  int stride;
  size_t place;                 // in its arena, in floats for each row
  bool late;                    // whether it only has the rows that need logits
  std::vector<float> constant;  // if not empty, the value of every row
};

// Some columns of a buffer.
struct Columns {
  int buffer, offset, width;
};

struct Step {
  RowOp op;
  std::vector<Columns> inputs;
  int output;
};

struct Schedule {
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  size_t cache_steps;        // after these, only the rows that need logits go on
  std::vector<int> carried;  // the buffers that are in use at that point
  size_t group_steps;        // after these, no other rank is involved
};

// Memory for buffers. It is in huge pages, since a kernel that walks down a column touches a small
// page for every row.
class Arena {
 public:
  float* get(size_t floats);

 private:
  std::shared_ptr<float> memory_;
  size_t bytes_ = 0;
};

class Plan {
 public:
  explicit Plan(Schedule schedule);

  int logits_width() const { return schedule_.buffers[logits_buffer_].width; }
  // If `logits` is null, it runs only the steps that the other ranks depend on.
  // A pass may be run in several parts: in order, with the same spans, and no other pass between.
  void run(const std::vector<Span>& spans, float* logits, int part, int parts);

 private:
  // Finds memory for every buffer.
  std::vector<Rows> lay_out(size_t rows, size_t wanted, float* logits);
  void run_steps(size_t first, size_t end, const std::vector<Rows>& buffers,
                 const std::vector<Token>& tokens) const;

  Schedule schedule_;
  int logits_buffer_;
  // For each step that is a dense product, the next such step's layers.
  std::vector<std::vector<Product>> next_products_;
  size_t early_width_ = 0, late_width_ = 0;
  Arena early_arena_, late_arena_;
};

}  // namespace warmlm
