// How packed weights lie in memory. pack.cpp writes this layout, and tier/reader.h reads it.
//
// A matrix is cut into *panels* of output rows, and each vector lane computes one row. No sum
// crosses lanes, so a result can't depend on how work is tiled. A panel runs along its columns:
//
//   panel  = record...
//   record = header, step...      the header has each row's scale, then each row's bias
//   step   = factors, codes       factors scale each group of a K-quant within its record
//
// Everything is indexed [...][row], so that one load fills a vector. It lies in the order in which
// a kernel reads it, since a CPU's prefetcher loses a stream of reads that jumps about.
//
// Integer codes are split into *planes* of 8, 4, 2 or 1 bits: 6 bits are a low plane of 4 and a
// high plane of 2. A plane is [word][row][4 bytes]. The same bits of a word's four bytes hold a
// *quad* of four columns, so a shift and a mask give the operand of a dot product instruction. Each
// word of a high plane is followed by the low plane's words for the same columns.
//
// Floats are [column][row], except that bf16 keeps two columns in each word.
#pragma once

#include "../rows.h"

namespace warmlm {

// Flips the top bit of each 8-bit integer code as it is stored. Arm's dot product wants them
// signed.
#ifdef __aarch64__
constexpr int32_t kByteCodeFlip = 0x80808080;
#else
constexpr int32_t kByteCodeFlip = 0;
#endif

// What a code stands for.
enum class Codes {
  linear,  // an integer
  fp4,     // E2M1
  iq4,     // an entry in the table of GGUF's IQ4 types
  fp8,     // E4M3; this and the rest are multiplied as floats
  f16,
  bf16,
  f32,
};

// Where a group of columns gets its scale. Without a bias, linear codes are centred on zero.
enum class Scales {
  none,
  affine,           // a scale and a bias, of any float type
  f16,              // a scale
  e8m0,             // a power of two
  e4m3,             // an 8-bit float
  nested,           // an f16 scale times a signed byte
  nested_minimums,  // likewise, less an f16 minimum times a second byte
  nested_nibbles,   // likewise, with both factors in one byte
};

// All that the kernels need to know of a format. It is their template argument.
struct Layout {
  Codes codes;
  int bits;
  int group;  // columns that share a scale, in the weights and in the activations
  Scales scales;

  constexpr bool is_float() const { return codes >= Codes::fp8; }

  constexpr bool has_bias() const {
    return scales == Scales::affine || scales == Scales::nested_minimums ||
           scales == Scales::nested_nibbles;
  }

  // The width of the low plane. The high plane, if there is one, has the other bits.
  constexpr int low_bits() const { return bits >= 8 ? 8 : bits >= 4 ? 4 : bits >= 2 ? 2 : 1; }

  // A step is one group, unless a word of a 1-bit plane needs more columns than that.
  constexpr int step_columns() const { return bits % 2 && group < 32 ? 32 : group; }
  constexpr int step_groups() const { return step_columns() / group; }

  // These sizes are for one row.
  constexpr int code_bytes() const { return step_columns() * bits / 8; }
  constexpr int factor_bytes() const {
    if (scales == Scales::nested_minimums) return 2 * step_groups();
    return scales == Scales::nested || scales == Scales::nested_nibbles ? step_groups() : 0;
  }
  constexpr int step_bytes() const { return code_bytes() + factor_bytes(); }
  constexpr int scale_bytes(Float affine_type) const {
    if (scales == Scales::none) return 0;
    if (scales == Scales::e8m0 || scales == Scales::e4m3) return 1;
    return scales == Scales::affine && affine_type == Float::f32 ? 4 : 2;
  }
};

// The sizes of one layer's panels.
struct Geometry {
  Float affine_type;  // of the scales and biases, if they are `Scales::affine`
  int columns;
  int steps;  // in a panel; the last step of floats may be padded with zeros
  int record_steps;
  size_t header_bytes;
  size_t panel_bytes;
};

}  // namespace warmlm
