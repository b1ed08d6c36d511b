// Prefetching, for kernels whose reads jump too far for the CPU to foresee them.
#pragma once

#include "vector.h"

namespace {

template <class T>
inline void prefetch(const T* start, int size) {
  for (int i = 0; i < size; i += kCacheLine / sizeof(T)) __builtin_prefetch(start + i);
}

}  // namespace
