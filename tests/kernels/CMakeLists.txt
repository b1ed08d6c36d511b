# The self-test, which needs no MLX and so can be cross-compiled, emulated or sanitised.
cmake_minimum_required(VERSION 3.25)
project(selftest LANGUAGES CXX)
option(EMULATE_AVX512 "Build only the AVX-512 tier, over SIMDe, for a CPU that has AVX2" OFF)
option(EMULATE_AVX_VNNI "Build only the AVX-VNNI tier, for a CPU that has AVX-512 VNNI" OFF)

set(CMAKE_CXX_STANDARD 20)
include(../../warmlm/kernels/src/core.cmake)

function(add_emulated_tier name layer)
  add_kernels(emulated rows ${layer} ${ARGN})
  add_kernels(emulated matmul ${layer} ${ARGN})
  target_sources(core PRIVATE emulated_tier.cpp)
  set_source_files_properties(emulated_tier.cpp PROPERTIES COMPILE_DEFINITIONS TIER_NAME="${name}")
endfunction()

if(EMULATE_AVX512)
  # Inlining SIMDe takes minutes.
  add_emulated_tier(avx512 avx512_emulated.h -mavx2 -mfma -mf16c -Wno-psabi -fno-inline -Og
                    -I${CMAKE_CURRENT_LIST_DIR} -I${here})
elseif(EMULATE_AVX_VNNI)
  # AVX-512 has the same instruction on 256 bits, in another encoding.
  add_emulated_tier(avx2_vnni avx2.h -mavx2 -mfma -mf16c -mavx512vl -mavx512vnni)
else()
  include(../../warmlm/kernels/src/tiers.cmake)
endif()

add_executable(selftest selftest.cpp selftest_rows.cpp)
target_link_libraries(selftest PRIVATE core)
