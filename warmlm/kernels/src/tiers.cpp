#include "tiers.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace warmlm {

#ifdef __aarch64__

extern const Tier neon, neon_dot;

std::vector<const Tier*> supported_tiers() {
  return {getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &neon_dot : &neon};
}

#else

extern const Tier avx2, avx512;

std::vector<const Tier*> supported_tiers() {
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512vnni")) return {&avx2};
  return {&avx512, &avx2};
}

#endif

}  // namespace warmlm
