// Asks the CPU which variants of the kernels it can run. The build asks too, through
// best_variant.cpp.
#pragma once

#include <vector>

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#else
#include <cpuid.h>
#endif

namespace warmlm {

// Returns their names, the fastest first, whether or not this build has them.
inline std::vector<const char*> cpu_variants() {
  std::vector<const char*> names;
#ifdef __aarch64__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) names.push_back("neon_i8mm");
    names.push_back("neon_dot");
  }
  names.push_back("neon_plain");
#else
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  if (__builtin_cpu_supports("avx512bw")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) names.push_back("avx512_bf16");
      names.push_back("avx512_vnni");
    }
    names.push_back("avx512_plain");
  }
  // Not every compiler's `__builtin_cpu_supports` knows AVX-VNNI.
  unsigned eax, ebx, ecx, edx;
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) {
    names.push_back("avx2_vnni");
  }
  names.push_back("avx2_fma");
#endif
  return names;
}

}  // namespace warmlm
