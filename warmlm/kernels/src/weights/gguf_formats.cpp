// Unpacks GGUF's block types. Each function's comment lists the block's fields and their bytes.
#include "formats.h"

namespace warmlm {
namespace {

// Reads `count` fields of `Bits` bits, and puts each at bit `shift` of its byte in `out`.
//
// GGUF stores fields in runs of `Run` bytes: the first `Run` fields in the lowest bits of those
// bytes, the next `Run` in the bits above, and so on. A shift of zero starts the bytes afresh.
template <int Bits, int Run>
void read_fields(const uint8_t* __restrict bytes, uint8_t* __restrict out, int count,
                 int shift = 0) {
  constexpr int kMask = (1 << Bits) - 1;
  for (const uint8_t* end = out + count; out < end; bytes += Run) {
    for (int bit = 0; bit < 8; bit += Bits, out += Run) {
      for (int i = 0; i < Run; ++i) {
        out[i] = (shift ? out[i] : 0) | (bytes[i] >> bit & kMask) << shift;
      }
    }
  }
}

// Reads the eight 6-bit scales and minimums that Q4_K and Q5_K keep in 12 bytes.
void read_factors_and_minimums(const uint8_t* bytes, Unpacked& out) {
  for (int i = 0; i < 4; ++i) {
    out.factors[i] = bytes[i] & 63;
    out.minimums[i] = bytes[4 + i] & 63;
    out.factors[4 + i] = (bytes[8 + i] & 15) | (bytes[i] >> 6) << 4;
    out.minimums[4 + i] = bytes[8 + i] >> 4 | (bytes[4 + i] >> 6) << 4;
  }
}

// Turns 6-bit factors into signed ones.
void centre_factors(Unpacked& out, int count) {
  for (int i = 0; i < count; ++i) out.factors[i] -= 32;
}

}  // namespace

// Scale 2, codes 16. IQ4_NL is stored alike.
void unpack_q4_0(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  read_fields<4, 16>(block.weights + 2, out.codes, 32);
}

// Scale 2, bias 2, codes 16.
void unpack_q4_1(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  out.bias = block.weights + 2;
  read_fields<4, 16>(block.weights + 4, out.codes, 32);
}

// Scale 2, high bits 4, low bits 16.
void unpack_q5_0(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  read_fields<4, 16>(block.weights + 6, out.codes, 32);
  read_fields<1, 1>(block.weights + 2, out.codes, 32, 4);
}

// Scale 2, bias 2, high bits 4, low bits 16.
void unpack_q5_1(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  out.bias = block.weights + 2;
  read_fields<4, 16>(block.weights + 8, out.codes, 32);
  read_fields<1, 1>(block.weights + 4, out.codes, 32, 4);
}

// Scale 2, signed codes 32.
void unpack_q8_0(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  const uint8_t* codes = block.weights + 2;
  for (int i = 0; i < 32; ++i) out.codes[i] = codes[i] ^ 0x80;
}

// Exponent 1, codes 16.
void unpack_gguf_mxfp4(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  read_fields<4, 16>(block.weights + 1, out.codes, 32);
}

// Factors and minimums 16, codes 64, scale 2, minimum 2.
void unpack_q2_k(const Block& block, Unpacked& out) {
  for (int i = 0; i < 16; ++i) out.factors[i] = block.weights[i];
  read_fields<2, 32>(block.weights + 16, out.codes, 256);
  out.scale = block.weights + 80;
  out.bias = block.weights + 82;
}

// High bits 32, low bits 64, factors' low bits 8, factors' high bits 4, scale 2.
void unpack_q3_k(const Block& block, Unpacked& out) {
  read_fields<2, 32>(block.weights + 32, out.codes, 256);
  read_fields<1, 32>(block.weights, out.codes, 256, 2);
  read_fields<4, 8>(block.weights + 96, out.factors, 16);
  read_fields<2, 4>(block.weights + 104, out.factors, 16, 4);
  centre_factors(out, 16);
  out.scale = block.weights + 108;
}

// Scale 2, minimum 2, factors and minimums 12, codes 128.
void unpack_q4_k(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  out.bias = block.weights + 2;
  read_factors_and_minimums(block.weights + 4, out);
  read_fields<4, 32>(block.weights + 16, out.codes, 256);
}

// Scale 2, minimum 2, factors and minimums 12, high bits 32, low bits 128.
void unpack_q5_k(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  out.bias = block.weights + 2;
  read_factors_and_minimums(block.weights + 4, out);
  read_fields<4, 32>(block.weights + 48, out.codes, 256);
  read_fields<1, 32>(block.weights + 16, out.codes, 256, 4);
}

// Low bits 128, high bits 64, signed factors 16, scale 2.
void unpack_q6_k(const Block& block, Unpacked& out) {
  read_fields<4, 64>(block.weights, out.codes, 256);
  read_fields<2, 32>(block.weights + 128, out.codes, 256, 4);
  for (int i = 0; i < 16; ++i) out.factors[i] = block.weights[192 + i];
  out.scale = block.weights + 208;
}

// Scale 2, factors' high bits 2, factors' low bits 4, codes 128.
void unpack_iq4_xs(const Block& block, Unpacked& out) {
  out.scale = block.weights;
  read_fields<4, 1>(block.weights + 4, out.factors, 8);
  read_fields<2, 1>(block.weights + 2, out.factors, 8, 4);
  centre_factors(out, 8);
  read_fields<4, 16>(block.weights + 8, out.codes, 256);
}

}  // namespace warmlm
