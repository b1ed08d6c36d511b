// What attention and the row operations ask of an instruction set: single-threaded jobs.
#pragma once

#include "rows.h"

namespace warmlm {

enum class Activation { silu, gelu_tanh, gelu_sigmoid, gelu };
enum class Arithmetic { add, multiply, divide };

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

struct RowKernels {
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
