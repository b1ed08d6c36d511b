// Reads a panel's codes and scales into vectors. weights/layout.h describes what it reads.
#pragma once

#include "../weights/jobs.h"
#include "vector.h"

namespace {

constexpr int kPanelRows = kLanes * kPanelVectors;
constexpr int kWordBytes = kPanelRows * 4;  // one word for every row of a panel

// What a group's codes are multiplied by, and what is added then.
struct Scaling {
  F32 scale;
  F32 bias;
};

// E2M1's values are doubled to make them integers. Both tables have their centre added.
constexpr int kFp4Centre = 12;
constexpr uint8_t kFp4Values[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
constexpr int kIq4Centre = 128;
constexpr uint8_t kIq4Values[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                    129, 141, 153, 166, 181, 197, 217, 241};

// `load_fp8` gives E4M3's values divided by this.
constexpr float kFp8Divisor = 256;

// Walks along a panel, one step at a time. Each method's `vector` chooses `kLanes` of its rows.
template <Layout L>
class Reader {
 public:
  // The codes are unsigned, and this one is the middle of their range.
  static constexpr int kCentre = L.codes == Codes::fp4   ? kFp4Centre
                                 : L.codes == Codes::iq4 ? kIq4Centre
                                 : L.is_float()          ? 0
                                                         : 1 << (L.bits - 1);

  Reader(const Geometry& geometry, const uint8_t* panel)
      : header_(panel),
        step_(panel + geometry.header_bytes),
        header_bytes_(geometry.header_bytes),
        record_steps_(geometry.record_steps),
        steps_left_(geometry.record_steps),
        affine_type_(geometry.affine_type) {}

  void advance() {
    step_ += kStepBytes;
    if (L.scales == Scales::none || --steps_left_ > 0) return;
    header_ = step_;
    step_ += header_bytes_;
    steps_left_ = record_steps_;
  }

  // Moves on within a step of floats, by an even number of columns.
  void skip_floats(int columns) { step_ += columns * kPanelRows * L.bits / 8; }

  // Returns the codes of four columns, one in each byte of a lane.
  [[gnu::always_inline]] I32 codes(int quad, int vector) const {
    constexpr int kHighBits = L.bits - kLowBits;
    const uint8_t* words = step_ + kFactorBytes;
    I32 codes = {};
    if constexpr (kHighBits == 0) {
      codes = plane<kLowBits, 0>(words, quad, vector);
    } else {
      // A run is one word of the high plane, and the words of the low plane for the same columns.
      constexpr int kRunQuads = 8 / kHighBits;
      const uint8_t* run = words + quad / kRunQuads * (L.bits / kHighBits) * kWordBytes;
      codes = plane<kHighBits, kLowBits>(run, quad % kRunQuads, vector);
      codes |= plane<kLowBits, 0>(run + kWordBytes, quad % kRunQuads, vector);
    }
    if constexpr (L.codes == Codes::fp4) return look_up(kFp4Values, codes);
    if constexpr (L.codes == Codes::iq4) return look_up(kIq4Values, codes);
    return codes;
  }

  // Returns the word that holds two columns of bf16.
  I32 pair(int index, int vector) const {
    return read<I32>(step_ + index * kWordBytes + vector * sizeof(I32));
  }

  // Returns one column of floats, before any scale.
  [[gnu::always_inline]] F32 floats(int column, int vector) const {
    const int index = column * kPanelRows + vector * kLanes;
    if constexpr (L.codes == Codes::fp8) return load_fp8(step_ + index);
    if constexpr (L.codes == Codes::f16) return load((const Half*)step_ + index);
    if constexpr (L.codes == Codes::f32) return load((const float*)step_ + index);
    const I32 both = pair(column / 2, vector);
    return (F32)(column % 2 ? both & -65536 : both << 16);
  }

  // Returns the scaling of one of this step's groups. A weight is scale * code + bias, or, in a
  // layout without a bias, scale * (code - kCentre).
  [[gnu::always_inline]] Scaling scaling(int group, int vector) const {
    const int row = vector * kLanes;
    const Half* halves = (const Half*)header_ + row;
    const int8_t* factors = (const int8_t*)step_ + row;
    Scaling result = {};
    if constexpr (L.scales == Scales::affine) {
      with_type(affine_type_, [&]<class T>(T) {
        const T* values = (const T*)header_ + row;
        result = {load(values), load(values + kPanelRows)};
      });
    } else if constexpr (L.scales == Scales::f16) {
      result.scale = load(halves);
    } else if constexpr (L.scales == Scales::e8m0) {
      result.scale = (F32)((widen((const int8_t*)header_ + row) & 255) << 23);
    } else if constexpr (L.scales == Scales::e4m3) {
      result.scale = load_fp8(header_ + row) * splat(kFp8Divisor);
    } else if constexpr (L.scales == Scales::nested) {
      result.scale = load(halves) * to_floats(widen(factors + group * kPanelRows));
    } else if constexpr (L.scales == Scales::nested_minimums) {
      factors += 2 * group * kPanelRows;
      result.scale = load(halves) * to_floats(widen(factors));
      result.bias = -load(halves + kPanelRows) * to_floats(widen(factors + kPanelRows));
    } else if constexpr (L.scales == Scales::nested_nibbles) {
      const I32 both = widen(factors + group * kPanelRows);
      result.scale = load(halves) * to_floats(both & 15);
      result.bias = -load(halves + kPanelRows) * to_floats(both >> 4 & 15);
    }
    if constexpr (L.codes == Codes::fp4) result.scale *= splat(0.5f);
    if constexpr (L.codes == Codes::fp8) result.scale *= splat(kFp8Divisor);
    return result;
  }

 protected:
  static constexpr int kLowBits = L.low_bits();
  static constexpr int kFactorBytes = kPanelRows * L.factor_bytes();
  static constexpr int kStepBytes = kPanelRows * L.step_bytes();

  // Returns a quad's bits from a plane, moved to bit `To` of each byte.
  template <int Bits, int To>
  [[gnu::always_inline]] static I32 plane(const uint8_t* words, int quad, int vector) {
    constexpr int kQuads = 8 / Bits;
    const I32 word = panel_vector(words + quad / kQuads * kWordBytes, vector);
    if constexpr (Bits == 8) return word ^ kByteCodeFlip;
    const int from = quad % kQuads * Bits;
#ifdef __aarch64__
    // Arm can shift bytes, so a byte's highest bits need no mask.
    if (To == 0 && from + Bits == 8) return (I32)((uint8x16_t)word >> from);
#endif
    const I32 moved = from >= To ? word >> (from - To) : word << (To - from);
    return moved & int32_t((((1u << Bits) - 1) << To) * 0x01010101);
  }

  const uint8_t* header_;
  const uint8_t* step_;
  size_t header_bytes_;
  int record_steps_;
  int steps_left_;  // in this record
  Float affine_type_;
};

template <Layout L>
void read_row(const Geometry& geometry, const uint8_t* panel, int row, float* out) {
  constexpr int kStepColumns = L.step_columns();
  constexpr bool kHasBias = L.has_bias();
  const int vector = row / kLanes;
  const int lane = row % kLanes;
  Reader<L> reader(geometry, panel);
  for (int first = 0; first < geometry.columns; first += kStepColumns, reader.advance()) {
    if constexpr (L.is_float()) {
      const float scale = L.scales == Scales::none ? 1 : reader.scaling(0, vector).scale[lane];
      for (int column = 0; column < least(kStepColumns, geometry.columns - first); ++column) {
        out[first + column] = reader.floats(column, vector)[lane] * scale;
      }
    } else {
      _Pragma("GCC unroll 1") for (int column = 0; column < kStepColumns; column += 4) {
        const Scaling scaling = reader.scaling(column / L.group, vector);
        const float scale = scaling.scale[lane];
        const uint32_t quad = reader.codes(column / 4, vector)[lane];
        for (int i = 0; i < 4; ++i) {
          const int code = quad >> 8 * i & 255;
          out[first + column + i] =
              kHasBias ? scale * code + scaling.bias[lane] : scale * (code - Reader<L>::kCentre);
        }
      }
    }
  }
}

}  // namespace
