// Multiplies one group of a tile on Arm, in the order that keeps the tile within 32 registers.
// The arithmetic is that of `add_group` in integer_matmul.h.
#pragma once

#include "activations.h"
#include "panels.h"

namespace {

#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr bool kHasI8mm = true;
#else
constexpr bool kHasI8mm = false;
#endif

// Changes a group's operands to the form that a widened panel has. They are centred on zero, so
// that a sum needs no start from its input row.
template <int Offset, int Quads>
inline void arrange_widened(I32 (&operands)[Quads]) {
  WARMLM_UNROLL for (I32& operand : operands) operand =
      (I32)((uint8x16_t)operand - uint8_t(Offset));
  // An i8mm instruction multiplies two input rows by two rows of the panel, over eight columns. So
  // each two quads of four rows become eight columns of the first two rows, and of the last two.
  WARMLM_UNROLL for (int quad = 0; kHasI8mm && quad < Quads; quad += 2) {
    const int32x4x2_t zipped = vzipq_s32(operands[quad], operands[quad + 1]);
    operands[quad] = zipped.val[0];
    operands[quad + 1] = zipped.val[1];
  }
}

template <class Panel>
[[gnu::always_inline]] inline const uint8_t* block_of(const uint8_t* blocks, int row) {
  return blocks + row * int(Panel::kGroup + sizeof(BlockTail));
}

// Makes GCC address the blocks backwards. In LLVM's model of an A76, that saves a micro-op for each
// load.
template <int Rows, class Panel>
[[gnu::always_inline]] inline const uint8_t* from_their_end(const uint8_t* blocks) {
  const uint8_t* end = block_of<Panel>(blocks, Rows);
  asm("" : "+r"(end));
  return block_of<Panel>(end, -Rows);
}

// Adds the dot products of one input row and one vector of the panel to their sums.
template <class Panel>
[[gnu::always_inline]] inline void add_scaled(F32& sum, I32 dots, const Scaling& scaling,
                                              const uint8_t* block) {
  const auto* tail = (const BlockTail*)(block + Panel::kGroup);
  if constexpr (Panel::kHasBias) sum = fma(scaling.bias, splat(tail->sum), sum);
  sum = fma(from_origin(dots), scaling.scale * splat(tail->scale), sum);
}

// The dot product takes its inputs from one lane of a vector, so 16 columns need only one load.
template <int Rows, class Panel>
[[gnu::always_inline]] inline void add_group(const Panel& panel, int group, const uint8_t* blocks,
                                             F32 (&sums)[Rows][kPanelVectors]) {
  constexpr int kQuads = Panel::kGroup / 4;
  blocks = from_their_end<Rows, Panel>(blocks);
  I32 dots[Rows][kPanelVectors];
  WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
    const auto* tail = (const BlockTail*)(block_of<Panel>(blocks, r) + Panel::kGroup);
    const I32 start = Panel::kIsWidened ? origin() : vld1q_dup_s32(&tail->start);
    WARMLM_UNROLL for (I32& dot : dots[r]) dot = start;
  }
  WARMLM_UNROLL for (int first = 0; first < kQuads; first += kLanes) {
    I32 inputs[Rows];
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      inputs[r] = read<I32>(block_of<Panel>(blocks, r) + first * 4);
    }
    WARMLM_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const I32 weights = panel.operand(group * kQuads + first + lane, v);
        WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
          dots[r][v] = SignedDot::add(dots[r][v], weights, inputs[r], lane);
        }
      }
    }
  }
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const Scaling scaling = panel.centred(group, v);
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      add_scaled<Panel>(sums[r][v], dots[r][v], scaling, block_of<Panel>(blocks, r));
    }
  }
}

#ifdef __ARM_FEATURE_MATMUL_INT8

// On the matrix instruction, the input rows stay in registers, and the panel passes a vector at a
// time.
template <int Rows, class Panel>
requires Panel::kIsWidened [[gnu::always_inline]] inline void add_group(
    const Panel& panel, int group, const uint8_t* blocks, F32 (&sums)[Rows][kPanelVectors]) {
  constexpr int kPairs = (Rows + 1) / 2;
  constexpr int kEights = Panel::kGroup / 8;
  int64x2_t inputs[kPairs][kEights];  // each is eight columns of two rows
  WARMLM_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
    WARMLM_UNROLL for (int at = 0; at < kEights; at += 2) {
      const auto first = read<int64x2_t>(block_of<Panel>(blocks, 2 * pair) + 8 * at);
      const int other = least(2 * pair + 1, Rows - 1);
      const auto second = read<int64x2_t>(block_of<Panel>(blocks, other) + 8 * at);
      inputs[pair][at] = vzip1q_s64(first, second);
      inputs[pair][at + 1] = vzip2q_s64(first, second);
    }
  }
  WARMLM_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    I32 squares[kPairs][2];  // each is [input row][row of the panel]
    WARMLM_UNROLL for (auto& halves : squares) halves[0] = halves[1] = origin();
    WARMLM_UNROLL for (int at = 0; at < kEights; ++at) {
      WARMLM_UNROLL for (int half = 0; half < 2; ++half) {
        const I32 weights = panel.operand(2 * at + half, v);
        WARMLM_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
          asm volatile("smmla %0.4s, %1.16b, %2.16b"
                       : "+w"(squares[pair][half])
                       : "w"(inputs[pair][at]), "w"(weights));
        }
      }
    }
    const Scaling scaling = panel.centred(group, v);
    WARMLM_UNROLL for (int r = 0; r < Rows; ++r) {
      const int64x2_t low = (int64x2_t)squares[r / 2][0];
      const int64x2_t high = (int64x2_t)squares[r / 2][1];
      const I32 dots = (I32)(r % 2 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
      add_scaled<Panel>(sums[r][v], dots, scaling, block_of<Panel>(blocks, r));
      asm volatile("" : "+w"(sums[r][v]));  // or GCC puts this off, and keeps the squares in memory
    }
  }
}

#endif

}  // namespace
