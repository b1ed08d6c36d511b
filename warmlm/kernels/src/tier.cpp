// Joins the tables of kernels into tiers.
#include "tier.h"

#include <string_view>

#include "cpu.h"

namespace warmlm {

// The tables are weak, so the address of one that this build left out is null.
#ifdef __aarch64__
[[gnu::weak]] extern const RowKernels neon_rows;
[[gnu::weak]] extern const MatmulKernels neon_matmul, neon_dot_matmul, neon_i8mm_matmul;
#else
[[gnu::weak]] extern const RowKernels avx2_rows, avx512_rows;
[[gnu::weak]] extern const MatmulKernels avx2_matmul, avx2_vnni_matmul;
[[gnu::weak]] extern const MatmulKernels avx512_plain_matmul, avx512_matmul;
[[gnu::weak]] extern const Kernel avx512_bf16_dot;
#endif

static std::vector<Tier> built_tiers() {
  std::vector<Tier> tiers;
  const auto add = [&](const char* name, const char* variant, const RowKernels* rows,
                       const MatmulKernels* matmul, const Kernel* bf16_dot = nullptr) {
    if (matmul) tiers.push_back({*rows, matmul, name, variant, bf16_dot, bf16_dot != nullptr});
  };
#ifdef __aarch64__
  add("neon", "neon_plain", &neon_rows, &neon_matmul);
  add("neon", "neon_dot", &neon_rows, &neon_dot_matmul);
  add("neon", "neon_i8mm", &neon_rows, &neon_i8mm_matmul);
#else
  add("avx2", "avx2_fma", &avx2_rows, &avx2_matmul);
  add("avx2", "avx2_vnni", &avx2_rows, &avx2_vnni_matmul);
  add("avx512", "avx512_plain", &avx512_rows, &avx512_plain_matmul);
  add("avx512", "avx512_vnni", &avx512_rows, &avx512_matmul);
  if (&avx512_bf16_dot) {
    add("avx512", "avx512_bf16", &avx512_rows, &avx512_matmul, &avx512_bf16_dot);
  }
#endif
  return tiers;
}

std::vector<const Tier*> supported_tiers() {
  static const std::vector<Tier> built = built_tiers();
  std::vector<const Tier*> tiers;
  for (std::string_view variant : cpu_variants()) {
    for (const Tier& tier : built) {
      if (tier.variant == variant) tiers.push_back(&tier);
    }
  }
  return tiers;
}

}  // namespace warmlm
