// The dot products of a widened panel, on Arm's int8 matrix instructions.
#pragma once

#include "activations.h"
#include "panels.h"

namespace {

// One instruction multiplies two input rows by two rows of the panel, over eight columns. So each
// two quads of four rows become eight columns of the first two rows, and of the last two.
template <int Quads>
inline void arrange_for_i8mm(I32 (&operands)[Quads]) {
  WARMLM_UNROLL for (int quad = 0; quad < Quads; quad += 2) {
    const int32x4x2_t zipped = vzipq_s32(operands[quad], operands[quad + 1]);
    operands[quad] = zipped.val[0];
    operands[quad + 1] = zipped.val[1];
  }
}

// Does what integer_matmul.h's `dot_group` does, for operands that are arranged so.
template <int Rows, int Group, bool HasBias, class Dot>
[[gnu::always_inline]] inline void dot_group(const WidenedPanel<Group, HasBias, Dot>& panel, int,
                                             const uint8_t* blocks,
                                             I32 (&dots)[Rows][kPanelVectors]) {
  constexpr int kBlock = Group + sizeof(BlockTail);
  constexpr int kPairs = (Rows + 1) / 2;
  I32 squares[kPairs][kPanelVectors][2] = {};  // each is [input row][row of the panel]
  WARMLM_UNROLL for (int quad = 0; quad < Group / 4; quad += 2) {
    WARMLM_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      const int8_t* first = (const int8_t*)blocks + 2 * pair * kBlock + quad * 4;
      const int8_t* second = 2 * pair + 1 < Rows ? first + kBlock : first;
      const int8x16_t inputs = vcombine_s8(vld1_s8(first), vld1_s8(second));
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        WARMLM_UNROLL for (int half = 0; half < 2; ++half) {
          I32& square = squares[pair][v][half];
          square = vmmlaq_s32(square, inputs, (int8x16_t)panel.operand(quad + half, v));
        }
      }
    }
  }
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    const I32 start = splat_word(blocks + r * kBlock + Group + offsetof(BlockTail, start));
    WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const int64x2_t low = (int64x2_t)squares[r / 2][v][0];
      const int64x2_t high = (int64x2_t)squares[r / 2][v][1];
      dots[r][v] = start + (I32)(r % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
    }
  }
}

}  // namespace
