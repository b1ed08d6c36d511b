// What the threaded operations ask of an instruction set: single-threaded jobs on plain memory.
//
// Code in tier/ is compiled once for each instruction set. It must not instantiate anything that
// other files also use (so no standard containers): the linker keeps one copy of an inline
// function, and might keep one that this CPU can't run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmlm {

enum class Float { f32, f16, bf16 };
enum class Activation { silu, gelu_tanh, gelu_sigmoid, gelu };
enum class Arithmetic { add, multiply, divide };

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

struct Query {
  const float* query;
  float* output;
  int first, end;           // the keys that it sees
  const uint8_t* allowed;   // optional, by key
  const float* score_bias;  // optional, by key
  float sink;               // a score that takes weight and has no value; -inf for none
};

struct KeysAndValues {
  const void *keys, *values;
  size_t key_stride, value_stride;  // in elements
  int key_size, value_size;         // multiples of `kHeadMultiple`
  Float type;
};

constexpr int kHeadMultiple = 16;
constexpr int kScorePadding = 32;

// Queries that share one head's keys and values.
struct AttentionJob {
  KeysAndValues kv;
  Query* queries;
  int count;
  float scale;
  float* scores;  // count * score_stride, with score_stride >= the last key + kScorePadding
  size_t score_stride;
};

struct Rotation {
  int head_size;
  int dims;  // the leading part of each head that turns
  bool interleaved;
  const float* frequencies;  // dims / 2
};

constexpr int kMaxRotationDims = 1024;

struct Tier {
  const char* name;
  int panel_rows;
  int (*tile_rows)(const Format&, int rows);
  void (*quantize_row)(const Format&, const float* row, uint8_t* blocks, size_t block_stride);
  void (*multiply_panel)(const PanelJob&);
  void (*attend)(const AttentionJob&);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int size);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, float* out,
                     int size);
  void (*rotate)(const Rotation&, float position, const float* x, float* out, int heads);
  void (*activate)(Activation, const float* gate, const float* factor, float* out, int size);
  void (*combine)(Arithmetic, const float* a, const float* b, float* out, int size);
  void (*to_half)(const float* x, uint16_t* out, int size);
  void (*to_float)(Float, const void* x, float* out, int size);
};

}  // namespace warmlm
