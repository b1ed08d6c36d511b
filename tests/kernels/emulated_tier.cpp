// Stands in for tier.cpp when a tier is built from other instructions than its own.
#include "tier.h"

namespace warmlm {

extern const RowKernels emulated_rows;
extern const MatmulKernels emulated_matmul;

std::vector<const Tier*> supported_tiers() {
  static const Tier tier = {emulated_rows, &emulated_matmul,
                            TIER_NAME,     TIER_NAME,
                            nullptr,       emulated_rows.attend_in_bf16 != nullptr};
  return {&tier};
}

}  // namespace warmlm
