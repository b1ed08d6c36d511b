// A model's pass over one token, recorded from MLX's graph and replayed over any rows.
//
// Every step treats rows alike, and attention reads each row's own cache up to its own position.
// So one replay serves prefill, a batch and drafts together, with no Python and no MLX scheduler
// between the steps, and gives each row the bits that it would get alone.
#pragma once

#include "primitives.h"

namespace warmlm {

// Consecutive tokens of one sequence.
struct Span {
  std::vector<int32_t> tokens;
  int position;
  int wanted;  // how many of the last tokens need logits
  std::vector<LayerCache> layers;
  std::vector<const float*> given;  // for each token, or empty: see `Token`
};

class Plan {
 public:
  // Throws `invalid_argument`, naming the operation, if the graph has one that we can't replay.
  Plan(const Tier& tier, const std::vector<mx::array>& stores, const mx::array& logits);

  int logits_width() const { return buffers_[logits_].width; }
  // With no place for the logits, it does only what other machines need in order to get them.
  void run(const std::vector<Span>& spans, float* logits);

 private:
  class Recorder;

  struct Buffer {
    int width;
    int last_use = -1;            // the last step that reads it
    size_t place = 0;             // in the arena, in floats for each row
    std::vector<float> constant;  // if not empty, the value of every row
  };
  struct Value {
    int buffer, offset, width;
  };
  struct Step {
    RowOp op;
    std::vector<Value> inputs;
    int output;
  };

  void place_buffers();

  static constexpr int kTokens = 0, kPositions = 1;
  std::vector<Buffer> buffers_;
  std::vector<Step> steps_;
  size_t cache_steps_;        // after these, only the rows that need logits go on
  std::vector<int> carried_;  // the buffers that are in use at that point
  size_t group_steps_ = 0;    // after these, no other machine is involved
  int logits_;
  size_t arena_width_ = 0;
  std::vector<float> arena_;
};

}  // namespace warmlm
