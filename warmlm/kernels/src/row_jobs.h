// What attention and the row operations ask of an instruction set: single-threaded jobs.
#pragma once

#include "rows.h"

namespace warmlm {

struct Query {
  const float* query;
  float* output;
  int first, end;           // the keys that it sees
  const uint8_t* allowed;   // optional, by key
  const float* score_bias;  // optional, by key
  float sink;               // a score that takes weight and has no value; -inf for none
  // In a tree of drafts: the slots of its branch's keys, from the tree's root on.
  const int* branch = nullptr;
};

// One head's keys or values: a vector for each position.
struct HeadVectors {
  const void* data;
  size_t stride;  // in bytes
  int size;
  int bits = 0;  // if they are quantised, as tier/quantized_kv.h describes
};

struct KeysAndValues {
  HeadVectors keys, values;
  Float type;  // f32 if they are quantised
  // Latent attention keeps the end of each key apart. Its size is otherwise zero.
  HeadVectors key_ends = {};
};

// A score is its dot product times `scale`. With a soft cap, it is then `cap * tanh(score)`.
struct Scoring {
  float scale;
  float cap = 0;
  // Rounds to bf16, for twice the speed. Every query must start at key 0, with no mask, sink or
  // cap.
  bool in_bf16 = false;
  // Likewise to int16. Every query must also end at the same key, and the keys must be f32.
  bool in_int16 = false;
};

constexpr int kScorePadding = 32;
constexpr int kBf16KeyBlock = 128;

// Consecutive queries of one branch of a tree, and a copy of the last keys and values that they
// see. The copy is indexed by position, as if the branch were the only one.
struct Branch {
  int first_query, end_query;
  const void *keys, *values, *key_ends;
};

// Queries that share one head's keys and values.
struct AttentionJob {
  KeysAndValues kv;
  Query* queries;
  int count;
  Scoring scoring;
  float* scores;  // count * score_stride, with score_stride >= the last key + kScorePadding
  size_t score_stride;
  float* decoded;  // for a quantised cache: room for kBf16KeyBlock keys, or as many values
  // With branches, each has its own keys from `fork` on. In bf16, that is the start of a block.
  int fork = INT32_MAX;
  const Branch* branches = nullptr;
  int branch_count = 0;
};

struct Rotation {
  int head_size;
  int dims;  // the leading part of each head that turns
  bool interleaved;
  const float* frequencies;  // dims / 2
};

constexpr int kMaxRotationDims = 1024;

// An argument of an elementwise function: a run of numbers, or one number for the whole run.
struct Operand {
  const float* data;
  bool repeats;
};

constexpr int kMaxOperands = 3;
using ElementwiseFunction = void (*)(const Operand* operands, float* out, int size);

struct NamedFunction {
  const char* name;  // MLX's name for the primitive, where MLX has one
  ElementwiseFunction function;
};

// Consecutive tokens through some channels of a causal depthwise convolution.
struct ConvolutionJob {
  float* history;        // [tap][channel]: the `taps - 1` inputs before these, oldest first
  const float* weights;  // [tap][channel], and then the bias
  int taps;
  int stride;  // between the taps of `history` and of `weights`; a multiple of the lane count
  Rows input;
  Rows output;  // with no data, only the history moves on
  bool silu;    // whether that follows
  int rows;
};

constexpr int kMaxTaps = 8;

// Consecutive tokens through some columns of one head of linear attention. Each token does
//   state = decay * state
//   value = strength * (value - key . state)     only under the delta rule
//   state = state + key x value
//   output = query . state
struct LinearAttentionJob {
  float* state;  // [key element][column], with `vectors` whole vectors of columns
  int vectors;
  Rows queries, keys, values;
  Rows decays;     // one number, or one for each key element
  Rows strengths;  // one number; with no data, this is Mamba 2's rule
  Rows output;     // with no data, only the state moves on
  int rows;
  const float* next_state;  // of the job that probably follows, to prefetch; may be null
};

constexpr int kMaxStateVectors = 4;

struct RowKernels {
  int lanes;
  const NamedFunction* elementwise;  // ends with a null name
  void (*attend)(const AttentionJob&);
  void (*attend_in_bf16)(const AttentionJob&);  // may be null; `scores` is its working memory
  void (*convolve)(const ConvolutionJob&);
  void (*attend_linearly)(const LinearAttentionJob&);
  void (*rms_norm)(const float* x, const float* weight, float eps, float* out, int size);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, float* out,
                     int size);
  void (*rotate)(const Rotation&, float position, const float* x, float* out, int heads);
  void (*softmax)(const float* x, float* out, int size);
  float (*sum)(const float* x, int size);
  void (*to_half)(const float* x, uint16_t* out, int size);
  void (*quantize_kv)(const float* x, void* out, int size, int bits);
  void (*rotate_groups)(const float* x, float* out, int size);  // as `quantize_kv` does
  void (*to_float)(Float, const void* x, float* out, int size);
};

}  // namespace warmlm
