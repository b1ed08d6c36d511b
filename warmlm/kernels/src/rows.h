// The plain types that every kernel shares.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warmlm {

enum class Float { f32, f16, bf16 };

// Rows of 32-bit elements. A stride of zero gives every row the same values.
struct Rows {
  float* data;
  size_t stride;
  int width;

  float* operator[](size_t row) const { return data + row * stride; }
  int32_t integer(size_t row) const { return *(const int32_t*)(*this)[row]; }
};

}  // namespace warmlm
