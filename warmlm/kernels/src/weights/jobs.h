// What the matrix products ask of an instruction set: single-threaded jobs on plain memory.
#pragma once

#include "../rows.h"

namespace warmlm {

// A weight matrix is cut into panels of `Tier::panel_rows` output rows, and each vector lane
// computes one row. No sum crosses lanes, so a result can't depend on how work is tiled.
//
// A float panel is [column][row]. In bf16, rows i and i + panel_rows / 2 share a word, so that one
// instruction widens either.
//
// A quantised panel is one record for each group of columns:
//   codes [word][row][4 bytes], scales [row], biases [row]
// At 8 bits a word holds 4 columns, stored as code - 128. At 4 bits it holds 8: the first 4 in
// the low halves of its bytes and the next 4 in the high halves.
struct Format {
  int bits;    // 4 or 8; 0 for floats
  int group;   // 32 or 64
  Float type;  // of the floats, or of the scales and biases
  int columns;
  size_t record_bytes;
  size_t panel_bytes;
};

// Follows the int8 codes of each group of quantised activations.
struct BlockTail {
  float scale;
  float sum;      // of the values before rounding
  int32_t start;  // the dot product's initial value, which centres the weights' codes on zero
  int32_t unused;
};

// Multiplies one panel by every input row. The rows are cut into `tiles` runs of near-equal
// height. Quantised activations are laid out [tile][group][row in tile].
struct PanelJob {
  const Format* format;
  const uint8_t* panel;
  const void* input;
  size_t input_stride;  // in floats; unused for quantised activations
  int rows;
  int tiles;
  float* output;
  size_t output_stride;
  int width;         // of the panel's rows, how many exist
  uint8_t* scratch;  // panel_rows * columns bytes
};

struct MatmulKernels {
  int panel_rows;
  int (*tile_rows)(const Format&, int rows);
  void (*quantize_row)(const Format&, const float* row, uint8_t* blocks, size_t block_stride);
  void (*multiply_panel)(const PanelJob&);
};

}  // namespace warmlm
