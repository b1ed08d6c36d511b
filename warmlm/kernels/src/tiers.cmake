# Adds variants of the target architecture to `core`. tier.cpp chooses among them at run time.
target_sources(core PRIVATE ${here}/tier.cpp)

# The baseline is always built, so that an environment still works after a move to another CPU.
if(NOT DEFINED WARMLM_VARIANTS)
  set(WARMLM_VARIANTS "$ENV{WARMLM_VARIANTS}")
endif()
if(NOT WARMLM_VARIANTS AND CMAKE_CROSSCOMPILING)
  set(WARMLM_VARIANTS all)
elseif(NOT WARMLM_VARIANTS)
  try_run(status compiled SOURCES ${here}/best_variant.cpp RUN_OUTPUT_VARIABLE WARMLM_VARIANTS NO_CACHE)
endif()
string(REPLACE "," ";" wanted "${WARMLM_VARIANTS}")

# Like `add_kernels`, if one of the variants that use this table is wanted.
function(add_kernels_for variants name part layer)
  foreach(variant all ${variants})
    if(variant IN_LIST wanted)
      add_kernels(${name} ${part} ${layer} ${ARGN})
      # A weak reference takes nothing out of a static library, so what links `core` gets the table too.
      target_sources(core INTERFACE $<TARGET_OBJECTS:${name}_${part}>)
      return()
    endif()
  endforeach()
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  set(known neon_plain neon_dot neon_i8mm)
  list(APPEND wanted neon_plain)
  add_kernels_for(neon_plain neon rows neon.h)
  # GCC's first scheduling pass moves loads so far ahead that a tile's sums no longer fit the registers.
  set(in_order $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_kernels_for(neon_plain neon matmul neon.h ${in_order})
  add_kernels_for(neon_dot neon_dot matmul neon.h ${in_order} -march=armv8.2-a+dotprod)
  add_kernels_for(neon_i8mm neon_i8mm matmul neon.h ${in_order} -march=armv8.2-a+dotprod+i8mm)
else()
  set(known avx2_fma avx2_vnni avx512_plain avx512_vnni avx512_bf16)
  list(APPEND wanted avx2_fma)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw
             -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 warns of its own headers
  add_kernels_for(avx2_fma avx2 rows avx2.h ${avx2})
  add_kernels_for(avx2_fma avx2 matmul avx2.h ${avx2})
  add_kernels_for(avx2_vnni avx2_vnni matmul avx2.h ${avx2} -mavxvnni)
  add_kernels_for("avx512_plain;avx512_vnni;avx512_bf16" avx512 rows avx512.h ${avx512})
  add_kernels_for("avx512_vnni;avx512_bf16" avx512 matmul avx512.h ${avx512} -mavx512vnni)
  add_kernels_for(avx512_plain avx512_plain matmul avx512.h ${avx512} -DWARMLM_WITHOUT_VNNI)
  add_kernels_for(avx512_bf16 avx512 bf16_dot avx512.h ${avx512} -mavx512bf16)
endif()

list(REMOVE_ITEM wanted all ${known})
if(wanted)
  list(JOIN known ", " choices)
  message(WARNING "WARMLM_VARIANTS names ${wanted}, which is not built. The choices are all, ${choices}.")
endif()
