// The table of weight formats. A new format is one entry here and one unpacking function.
//
// Every tier compiles kernels for each layout that the table names, and pack.cpp moves the unpacked
// values into that layout unchanged.
#pragma once

#include "layout.h"

namespace warmlm {

// Row-major weights as a checkpoint holds them: `count` matrices of `rows` by `columns`.
struct Source {
  const uint8_t* weights;
  const uint8_t* scales;  // null if the format has none, or keeps them among its weights
  const uint8_t* biases;  // likewise
  Float affine_type;
  int count, rows, columns;
  bool may_round = false;  // whether floats may be multiplied as int16
};

// Where one block of a row lies in a `Source`.
struct Block {
  const uint8_t* weights;
  const uint8_t* scale;
  const uint8_t* bias;
  int columns;
};

// The values of one block, in one form for all formats.
struct Unpacked {
  uint8_t codes[256];  // one for each column, counted from zero; or the bytes of floats
  // The bytes of the header. These start as the block's `scale` and `bias`.
  const uint8_t* scale;
  const uint8_t* bias;
  uint8_t factors[16];   // for each group, if the scales are nested
  uint8_t minimums[16];  // likewise
};

using Unpack = void(const Block&, Unpacked&);

struct Format {
  const char* mode;  // as MLX names it, or GGUF in lower case
  int block_columns;
  int block_bytes;  // in `Source::weights`
  Layout layout;
  Unpack* unpack;
};

// In mlx_formats.cpp.
template <int Bits>
void unpack_bits(const Block& block, Unpacked& out);

// In gguf_formats.cpp.
Unpack unpack_q4_0, unpack_q4_1, unpack_q5_0, unpack_q5_1, unpack_q8_0, unpack_gguf_mxfp4;
Unpack unpack_q2_k, unpack_q3_k, unpack_q4_k, unpack_q5_k, unpack_q6_k, unpack_iq4_xs;

// A group of 128 is multiplied as two of 64: wider groups of activations would round too coarsely.
template <int Bits>
consteval Format affine(int group) {
  const Layout layout = {Codes::linear, Bits, group < 64 ? group : 64, Scales::affine};
  return {"affine", group, group * Bits / 8, layout, unpack_bits<Bits>};
}

// clang-format off
inline constexpr Format kFormats[] = {
    {"f32",        32,  128, {Codes::f32,    32, 32, Scales::none},            unpack_bits<32>},
    {"f16",        32,  64,  {Codes::f16,    16, 32, Scales::none},            unpack_bits<16>},
    {"bf16",       32,  64,  {Codes::bf16,   16, 32, Scales::none},            unpack_bits<16>},
    affine<1>(32), affine<1>(64), affine<1>(128),
    affine<2>(32), affine<2>(64), affine<2>(128),
    affine<3>(32), affine<3>(64), affine<3>(128),
    affine<4>(32), affine<4>(64), affine<4>(128),
    affine<5>(32), affine<5>(64), affine<5>(128),
    affine<6>(32), affine<6>(64), affine<6>(128),
    affine<8>(32), affine<8>(64), affine<8>(128),
    {"mxfp4",      32,  16,  {Codes::fp4,    4,  32, Scales::e8m0},            unpack_bits<4>},
    {"nvfp4",      16,  8,   {Codes::fp4,    4,  16, Scales::e4m3},            unpack_bits<4>},
    {"mxfp8",      32,  32,  {Codes::fp8,    8,  32, Scales::e8m0},            unpack_bits<8>},
    {"q4_0",       32,  18,  {Codes::linear, 4,  32, Scales::f16},             unpack_q4_0},
    {"q4_1",       32,  20,  {Codes::linear, 4,  32, Scales::affine},          unpack_q4_1},
    {"q5_0",       32,  22,  {Codes::linear, 5,  32, Scales::f16},             unpack_q5_0},
    {"q5_1",       32,  24,  {Codes::linear, 5,  32, Scales::affine},          unpack_q5_1},
    {"q8_0",       32,  34,  {Codes::linear, 8,  32, Scales::f16},             unpack_q8_0},
    {"q2_k",       256, 84,  {Codes::linear, 2,  16, Scales::nested_nibbles},  unpack_q2_k},
    {"q3_k",       256, 110, {Codes::linear, 3,  16, Scales::nested},          unpack_q3_k},
    {"q4_k",       256, 144, {Codes::linear, 4,  32, Scales::nested_minimums}, unpack_q4_k},
    {"q5_k",       256, 176, {Codes::linear, 5,  32, Scales::nested_minimums}, unpack_q5_k},
    {"q6_k",       256, 210, {Codes::linear, 6,  16, Scales::nested},          unpack_q6_k},
    {"iq4_nl",     32,  18,  {Codes::iq4,    4,  32, Scales::f16},             unpack_q4_0},
    {"iq4_xs",     256, 136, {Codes::iq4,    4,  32, Scales::nested},          unpack_iq4_xs},
    {"gguf_mxfp4", 32,  17,  {Codes::fp4,    4,  32, Scales::e8m0},            unpack_gguf_mxfp4},
};
// clang-format on

constexpr int kFormatCount = sizeof kFormats / sizeof(Format);

}  // namespace warmlm
