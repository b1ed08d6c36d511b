# The library `core`: the kernels without MLX or Python, so that tests can cross-compile them.
set(here ${CMAKE_CURRENT_LIST_DIR})
find_package(Threads REQUIRED)

# The compiler may fuse no multiply and add of its own accord: each would round differently in
# different tiles, and a token's result would depend on its batch.
set(arithmetic -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)

add_library(core STATIC ${here}/ops.cpp ${here}/pool.cpp ${here}/row_ops.cpp ${here}/tiers.cpp
                        ${here}/weights.cpp)
target_compile_options(core PRIVATE ${arithmetic})
target_include_directories(core PUBLIC ${here})
target_link_libraries(core PUBLIC Threads::Threads)

function(add_tier name layer)
  add_library(${name} OBJECT ${here}/tier/tier.cpp)
  target_compile_definitions(${name} PRIVATE WARMLM_TIER=${name} WARMLM_VECTOR_LAYER="${layer}")
  target_compile_options(${name} PRIVATE ${arithmetic} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_tier(neon neon.h)
  add_tier(neon_dot neon.h -march=armv8.2-a+dotprod)
else()
  add_tier(avx2 avx2.h -mavx2 -mfma -mf16c)
  add_tier(avx512 avx512.h -mavx512f -mavx512bw -mavx512vnni -mfma -mf16c
           -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 warns of its own headers
endif()
