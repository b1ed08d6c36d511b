// The integer dot products of an x86 CPU without VNNI. The vector layer that includes this gives
// the instructions, and the rows that fit its registers.
#pragma once

namespace {

constexpr bool kTakesSignedWeights = true;

using Words = uint16_t __attribute__((vector_size(sizeof(I32))));
using Unsigned = uint32_t __attribute__((vector_size(sizeof(I32))));

// Stops the compiler from reordering a chain of integer adds into a tree that spills.
inline I32 pinned(I32 x) {
  asm volatile("" : "+v"(x));
  return x;
}

// Adds two products of int16 to each lane. The add is in assembly, or GCC moves the sums to memory.
inline I32 add_word_products(I32 sum, I32 a, I32 b) {
  asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(multiply_words(a, b)));
  return sum;
}

// Adds four products of a weight and an activation to each lane.
template <CodeRange Range>
struct DotFor {
  static constexpr int kWidenedRows = kByteDotRows;
  static int32_t start(int first_pairs, int second_pairs) { return first_pairs + second_pairs; }
  static I32 add(I32 sum, I32 weights, I32 inputs) {
    if constexpr (Range == CodeRange::byte) {
      // The multiply wants one side unsigned, so the weight's sign moves to the activation.
      inputs = with_signs_of(weights, inputs);
      weights = magnitudes(weights);
    }
    return pinned(I32((Unsigned)sum + (Unsigned)add_words(multiply_bytes(weights, inputs))));
  }
  static I32 finish(I32 sum) { return sum; }
};

// Sums stay in 16-bit lanes for a whole group, which halves the multiplies. They may wrap on the
// way, but each ends in range.
template <>
struct DotFor<CodeRange::narrow> {
  static constexpr int kWidenedRows = kNarrowDotRows;
  static int32_t start(int first_pairs, int second_pairs) {
    return int32_t(uint16_t(first_pairs) | uint32_t(uint16_t(second_pairs)) << 16);
  }
  static I32 add(I32 sum, I32 weights, I32 inputs) {
    return pinned(I32((Words)sum + (Words)multiply_bytes(weights, inputs)));
  }
  static I32 finish(I32 sum) { return add_words(sum); }
};

}  // namespace
