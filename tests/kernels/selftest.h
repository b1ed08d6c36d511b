// What the parts of the self-test share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>

#include "tier.h"

using namespace warmlm;

inline Tier tier;  // the one under test
inline std::mt19937 generator(1);
inline int checks = 0;

inline void expect(const char* what, double got, double wanted, double tolerance) {
  ++checks;
  if (std::abs(got - wanted) <= tolerance) return;
  std::printf("%s: got %.9g, wanted %.9g\n", what, got, wanted);
  std::exit(1);
}

// Multiples of 1/64 below 2, which every float type holds exactly.
inline std::vector<float> numbers(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (int(generator() % 255) - 127) / 64.f;
  return values;
}

inline std::vector<uint8_t> stored(const std::vector<float>& values, Float type) {
  std::vector<uint8_t> bytes(values.size() * 4);
  if (type == Float::f32) std::memcpy(bytes.data(), values.data(), bytes.size());
  if (type == Float::f16) tier.to_half(values.data(), (uint16_t*)bytes.data(), values.size());
  for (size_t i = 0; type == Float::bf16 && i < values.size(); ++i) {
    std::memcpy(&bytes[2 * i], (const uint8_t*)&values[i] + 2, 2);
  }
  return bytes;
}

void check_row_kernels();
