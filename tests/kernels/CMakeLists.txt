# The self-test, which needs no MLX and so can be cross-compiled, emulated or sanitised.
cmake_minimum_required(VERSION 3.25)
project(selftest LANGUAGES CXX)
option(EMULATE_AVX512 "Build only the AVX-512 tier, over SIMDe, for a CPU that has AVX2" OFF)

set(CMAKE_CXX_STANDARD 20)
include(../../warmlm/kernels/src/core.cmake)

if(EMULATE_AVX512)
  # Inlining SIMDe takes minutes.
  set(flags -mavx2 -mfma -mf16c -Wno-psabi -fno-inline -Og -I${CMAKE_CURRENT_LIST_DIR} -I${here})
  add_kernels(avx512 rows avx512_emulated.h ${flags})
  add_kernels(avx512 matmul avx512_emulated.h ${flags})
  target_sources(core PRIVATE emulated_tier.cpp)
else()
  include(../../warmlm/kernels/src/tiers.cmake)
endif()

add_executable(selftest selftest.cpp selftest_rows.cpp)
target_link_libraries(selftest PRIVATE core)
