# Adds the tiers of the target architecture to `core`. tier.cpp chooses among them at run time.
target_sources(core PRIVATE ${here}/tier.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_kernels(neon rows neon.h)
  add_kernels(neon matmul neon.h)
  add_kernels(neon_dot matmul neon.h -march=armv8.2-a+dotprod)
  add_kernels(neon_i8mm matmul neon.h -march=armv8.2-a+dotprod+i8mm)
else()
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw
             -Wno-uninitialized -Wno-maybe-uninitialized)  # GCC 12 warns of its own headers
  add_kernels(avx2 rows avx2.h ${avx2})
  add_kernels(avx2 matmul avx2.h ${avx2})
  add_kernels(avx2_vnni matmul avx2.h ${avx2} -mavxvnni)
  add_kernels(avx512 rows avx512.h ${avx512})
  add_kernels(avx512 matmul avx512.h ${avx512} -mavx512vnni)
  add_kernels(avx512_plain matmul avx512.h ${avx512} -DWARMLM_WITHOUT_VNNI)
  add_kernels(avx512 bf16_dot avx512.h ${avx512} -mavx512bf16)
endif()
