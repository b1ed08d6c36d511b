// What the matrix products ask of an instruction set: single-threaded jobs on plain memory.
#pragma once

#include "formats.h"

namespace warmlm {

struct AttentionJob;

// Multiplies one panel by some input rows. The rows are cut into `tiles` runs of near-equal height.
struct PanelJob {
  const Geometry* geometry;
  const uint8_t* panel;
  const uint8_t* input;  // blocks from `Kernel::prepare`, as [tile][block][row in tile]
  int rows;
  int tiles;
  float* const* outputs;  // for each input row
  int first_output;       // where this panel's results go in each
  int width;              // of the panel's rows, how many exist
  float gain;             // multiplies each result
  const float* bias;      // null, or added after that; indexed like an output
  int directions;         // how many principal directions were taken out of each input row
  const float* amounts;   // of them, as [input row][direction]
  const uint16_t* along;  // this panel's results for them, as f16: [direction][row]
  uint8_t* scratch;       // `kScratchBytesAWeight` for each weight of the panel, padding included
};

constexpr int kScratchBytesAWeight = 2;

// The functions for one layout.
struct Kernel {
  int block_bytes;        // of one prepared group of activations
  int header_blocks = 0;  // before a row's groups, for what they have in common
  // Converts a row of activations to the blocks that `multiply` reads.
  void (*prepare)(const float* row, int columns, uint8_t* blocks);
  // Returns the most rows that a tile may have, in a job of `rows`.
  int (*tile_rows)(int rows);
  void (*multiply)(const PanelJob&);
  // Dequantises one row of a panel.
  void (*read_row)(const Geometry&, const uint8_t* panel, int row, float* out);
};

struct MatmulKernels {
  int panel_rows;
  Kernel by_format[kFormatCount];
  // Null, or a kernel that is quicker for many rows, and rounds floats to int16.
  const Kernel* in_int16[kFormatCount];
  // May be null. It is here since it needs the same instructions. `scores` is its working memory.
  void (*attend_in_int16)(const AttentionJob&);
  // Writes the amount of each direction in the row, and returns what is left of it: `rest`, or the
  // row itself if that has the smaller numbers. `columns` is a multiple of 16.
  const float* (*split_along)(const float* directions, int count, const float* row, int columns,
                              float* amounts, float* rest);
};

}  // namespace warmlm
