// The two forms in which the integer kernels read a panel. They have the same members.
#pragma once

#include "reader.h"

#ifdef __aarch64__
#include "neon_reader.h"
#endif

namespace {

#ifndef __aarch64__
template <Layout L>
using PanelReader = Reader<L>;
#endif

// A panel as it is stored. Its codes are unpacked in registers, again for each tile.
template <Layout L>
class StoredPanel : public PanelReader<L> {
  static constexpr int kCentre = Reader<L>::kCentre;
  static constexpr CodeRange kRange = kCentre == 128             ? CodeRange::byte
                                      : kCentre * L.group <= 512 ? CodeRange::narrow
                                                                 : CodeRange::medium;
  static constexpr bool kSigned = kRange == CodeRange::byte && kTakesSignedWeights;

 public:
  using Dot = DotFor<kRange>;
  static constexpr bool kIsWidened = false;
  static constexpr int kGroup = L.group;
  static constexpr int kStepGroups = L.step_groups();
  static constexpr bool kHasBias = L.has_bias();
  static constexpr int kOffset = kSigned ? 0 : kCentre;

  StoredPanel(const Geometry& geometry, const uint8_t* panel) : PanelReader<L>(geometry, panel) {}

  [[gnu::always_inline]] I32 operand(int quad, int vector) const {
    const I32 codes = this->codes(quad, vector);
    return kSigned ? codes ^ int32_t(0x80808080) : codes;
  }

  // Returns the scaling of codes that are centred on zero.
  [[gnu::always_inline]] Scaling centred(int group, int vector) const {
    Scaling result = this->scaling(group, vector);
    if constexpr (kHasBias) result.bias = fma(result.scale, splat(kCentre), result.bias);
    return result;
  }
};

// A panel that was unpacked once for all of its tiles, to a byte for each code and f32 scales. Many
// formats become the same one of these, so few kernels need compiling for every height of tile.
template <int Group, bool HasBias, class GroupDot>
class WidenedPanel {
 public:
  using Dot = GroupDot;
  static constexpr bool kIsWidened = true;
  static constexpr int kGroup = Group;
  static constexpr int kStepGroups = 1;
  static constexpr bool kHasBias = HasBias;

  struct Step {
    I32 operands[Group / 4][kPanelVectors];
    F32 scalings[HasBias ? 2 : 1][kPanelVectors];
  };
  static_assert(sizeof(Step) <= Group * kPanelRows * kScratchBytesAWeight);

  explicit WidenedPanel(const uint8_t* steps) : step_((const Step*)steps) {}

  void advance() { ++step_; }
  I32 operand(int quad, int vector) const {
#if defined(__aarch64__) && !defined(__ARM_FEATURE_MATMUL_INT8)
    return panel_vector(step_->operands[quad], vector);
#else
    const I32* codes = &step_->operands[quad][vector];
#ifdef WARMLM_WITHOUT_VNNI
    __builtin_prefetch(codes + kOperandsAhead);  // which adds 4% to the speed on Skylake
#endif
    return *codes;
#endif
  }
  Scaling centred(int, int vector) const {
    return {step_->scalings[0][vector], step_->scalings[HasBias][vector]};
  }

 private:
  static constexpr int kOperandsAhead = 16;

  const Step* step_;
};

}  // namespace
