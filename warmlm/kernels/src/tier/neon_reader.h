// Reads scales on Arm, where converting to floats is slow. The values are those of `Reader`.
#pragma once

#include "reader.h"

namespace {

template <Layout L>
class PanelReader : public Reader<L> {
 public:
  PanelReader(const Geometry& geometry, const uint8_t* panel)
      : Reader<L>(geometry, panel), end_(panel + geometry.panel_bytes) {
    if constexpr (kNested) read_header();
  }

  [[gnu::always_inline]] void advance() {
    Reader<L>::advance();
    if (kNested && this->steps_left_ == this->record_steps_ && this->header_ != end_) read_header();
  }

  [[gnu::always_inline]] Scaling scaling(int group, int vector) const {
    if constexpr (L.scales == Scales::f16) return {halves_of(this->header_, vector), splat(0)};
    if constexpr (!kNested) return Reader<L>::scaling(group, vector);
    const uint8_t* factors = this->step_ + group * kPanelRows * (kHasMinimums ? 2 : 1);
    Scaling result = {scales_[vector] * factors_of(factors, vector), splat(0)};
    if constexpr (kHasMinimums) {
      result.bias = minimums_[vector] * factors_of(factors + kPanelRows, vector);
    }
    return result;
  }

 private:
  static constexpr bool kHasMinimums = L.scales == Scales::nested_minimums;
  static constexpr bool kNested = L.scales == Scales::nested || kHasMinimums;

  // Converts a K-quant's f16 scales once for all of the record's groups.
  [[gnu::always_inline]] void read_header() {
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      scales_[v] = halves_of(this->header_, v);
      if constexpr (kHasMinimums)
        minimums_[v] = -halves_of(this->header_ + kPanelRows * sizeof(Half), v);
    }
  }

  // One load has the halves of two vectors.
  [[gnu::always_inline]] static F32 halves_of(const uint8_t* halves, int vector) {
    const auto both = read<float16x8_t>(halves + vector / 2 * sizeof(float16x8_t));
    return vector % 2 ? vcvt_high_f32_f16(both) : vcvt_f32_f16(vget_low_f16(both));
  }

  // One load has the factors of all of a panel's rows.
  [[gnu::always_inline]] static F32 factors_of(const uint8_t* factors, int vector) {
    const auto bytes = read<int8x16_t>(factors);
    const int16x8_t words = vector < 2 ? vmovl_s8(vget_low_s8(bytes)) : vmovl_high_s8(bytes);
    return from_origin(vector % 2 ? vaddw_high_s16(origin(), words)
                                  : vaddw_s16(origin(), vget_low_s16(words)));
  }

  const uint8_t* end_;
  F32 scales_[kPanelVectors] = {};
  F32 minimums_[kPanelVectors] = {};  // negated
};

}  // namespace
