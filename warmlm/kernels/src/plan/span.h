// What one pass of a plan is given: consecutive tokens of each sequence, and that sequence's
// caches.
#pragma once

#include <span>
#include <vector>

#include "../row_ops.h"

namespace warmlm {

// One attention layer's keys, or its values, as [head][slot][word].
struct CachedVectors {
  uint16_t* data;
  int words;  // that a vector takes
  int size;
  int bits;  // 0 for f16
};

// One attention layer's cache for one sequence.
struct AttentionCache {
  CachedVectors keys, values;
  int heads, slots;
  int base;  // the position in slot 0
};

// One recurrence's state for one sequence.
//
// A state can't go backwards. So tokens that may be undone leave it as it is, and their inputs go
// in a journal. A later pass applies those that were kept.
struct RecurrentCache {
  float* state;
  float* journal;  // one row of inputs for each token
  int journaled;   // the tokens in the journal, which come between the state and this pass
  bool settles;    // whether the journal is final; it is then applied and emptied
  bool undoable;   // whether this pass's tokens can be undone; if not, `settles` must be set
};

// Positions that attend to each other both ways, such as an image's.
struct BidirectionalBlock {
  int start, end;
};

// What a plan reads of each token, in this order. `kSections` begins RoPE's three positions.
enum TokenInput { kTokenId, kPosition, kAdapter, kSections, kTokenInputs = kSections + 3 };

struct Span {
  std::vector<int32_t> tokens;
  int position;
  int wanted;   // how many of the last tokens need logits
  int adapter;  // which LoRA adapter its tokens use, or 0
  std::vector<AttentionCache> attention;
  std::vector<RecurrentCache> recurrent;
  // These three are empty for text.
  std::vector<std::span<const float>>
      embeddings;                 // by token; one that is not empty replaces its own
  std::vector<int32_t> sections;  // [token][3]
  std::vector<BidirectionalBlock> blocks;
  bool blocks_in_full_layers;  // if not, only sliding windows heed the blocks
  // If the tokens are a tree of drafts, in depth-first order, each one's distance from the first.
  std::vector<int32_t> depths;
};

struct Token {
  const Span* span;
  int index;     // in its span, which is also the order of the slots that hold the span's KV
  int position;  // which the tokens of a tree share, if they are equally deep
};

// A run of a batch's rows that belong to one sequence.
struct SequenceRows {
  const Span* span;
  int first, count;
};

inline std::vector<SequenceRows> sequences_in(const Batch& batch) {
  std::vector<SequenceRows> sequences;
  for (int row = 0; row < batch.rows; ++row) {
    const Span* span = batch.tokens[row].span;
    if (sequences.empty() || sequences.back().span != span) sequences.push_back({span, row, 0});
    ++sequences.back().count;
  }
  return sequences;
}

}  // namespace warmlm
