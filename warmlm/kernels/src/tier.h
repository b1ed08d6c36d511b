// A tier is the kernels for one instruction set.
//
// Code in tier/ is compiled once for each instruction set. It must not instantiate anything that
// other files also use (so no standard containers): the linker keeps one copy of an inline
// function, and might keep one that this CPU can't run.
#pragma once

#include <vector>

#include "row_jobs.h"

namespace warmlm {

struct MatmulKernels;

struct Tier : RowKernels {
  const MatmulKernels* matmul;
  // Tiers of one name compute the same bits from the same kernels, and so share a disk cache.
  const char* name;
  const char* variant;  // tells tiers of one name apart, by the extensions that they use
};

// Returns the tiers that this CPU can run, the fastest first.
std::vector<const Tier*> supported_tiers();

}  // namespace warmlm
