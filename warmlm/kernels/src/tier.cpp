#include "tier.h"

#ifdef __aarch64__
#include <asm/hwcap.h>
#include <sys/auxv.h>
#else
#include <cpuid.h>
#endif

namespace warmlm {

#ifdef __aarch64__

extern const RowKernels neon_rows;
extern const MatmulKernels neon_matmul, neon_dot_matmul, neon_i8mm_matmul;

std::vector<const Tier*> supported_tiers() {
  static const Tier neon = {neon_rows, &neon_matmul, "neon", "neon_plain"};
  static const Tier neon_dot = {neon_rows, &neon_dot_matmul, "neon", "neon_dot"};
  static const Tier neon_i8mm = {neon_rows, &neon_i8mm_matmul, "neon", "neon_i8mm"};
  std::vector<const Tier*> tiers;
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) tiers.push_back(&neon_i8mm);
    tiers.push_back(&neon_dot);
  }
  tiers.push_back(&neon);
  return tiers;
}

#else

extern const RowKernels avx2_rows, avx512_rows;
extern const MatmulKernels avx2_matmul, avx2_vnni_matmul, avx512_plain_matmul, avx512_matmul;
extern const Kernel avx512_bf16_dot;

// Not every compiler's `__builtin_cpu_supports` knows this extension.
static bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}

std::vector<const Tier*> supported_tiers() {
  static const Tier avx2 = {avx2_rows, &avx2_matmul, "avx2", "avx2_fma"};
  static const Tier avx2_vnni = {avx2_rows, &avx2_vnni_matmul, "avx2", "avx2_vnni"};
  static const Tier avx512_plain = {avx512_rows, &avx512_plain_matmul, "avx512", "avx512_plain"};
  static const Tier avx512 = {avx512_rows, &avx512_matmul, "avx512", "avx512_vnni"};
  static const Tier avx512_bf16 = {avx512_rows,   &avx512_matmul,   "avx512",
                                   "avx512_bf16", &avx512_bf16_dot, true};
  // Every CPU with AVX2 and FMA has F16C too.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  std::vector<const Tier*> tiers;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
    if (__builtin_cpu_supports("avx512bf16")) tiers.push_back(&avx512_bf16);
    tiers.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx512bw")) tiers.push_back(&avx512_plain);
  if (has_avx_vnni()) tiers.push_back(&avx2_vnni);
  tiers.push_back(&avx2);
  return tiers;
}

#endif

}  // namespace warmlm
