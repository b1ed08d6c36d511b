#include "tier.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace warmlm {

#ifdef __aarch64__

extern const RowKernels neon_rows;
extern const MatmulKernels neon_matmul, neon_dot_matmul;

std::vector<const Tier*> supported_tiers() {
  static const Tier neon = {neon_rows, &neon_matmul, "neon", "neon"};
  static const Tier neon_dot = {neon_rows, &neon_dot_matmul, "neon", "neon_dot"};
  return {getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &neon_dot : &neon};
}

#else

extern const RowKernels avx2_rows, avx512_rows;
extern const MatmulKernels avx2_matmul, avx512_matmul;

std::vector<const Tier*> supported_tiers() {
  static const Tier avx2 = {avx2_rows, &avx2_matmul, "avx2", "avx2"};
  static const Tier avx512 = {avx512_rows, &avx512_matmul, "avx512", "avx512"};
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vnni")) return {&avx2};
  return {&avx512, &avx2};
}

#endif

}  // namespace warmlm
