// Stands in for tier.cpp when AVX-512 is emulated.
#include "tier.h"

namespace warmlm {

extern const RowKernels avx512_rows;
extern const MatmulKernels avx512_matmul;

std::vector<const Tier*> supported_tiers() {
  static const Tier avx512 = {avx512_rows, &avx512_matmul, "avx512", "avx512"};
  return {&avx512};
}

}  // namespace warmlm
