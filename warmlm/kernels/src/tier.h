// A tier is the kernels for one instruction set.
//
// Code in tier/ is compiled once for each instruction set. It must not instantiate anything that
// other files also use (so no standard containers): the linker keeps one copy of an inline
// function, and might keep one that this CPU can't run.
#pragma once

#include <vector>

#include "row_jobs.h"

namespace warmlm {

struct Kernel;
struct MatmulKernels;

struct Tier : RowKernels {
  const MatmulKernels* matmul;
  // Tiers of one name differ only in the extensions that they use. They compute the same bits,
  // except with `bf16_dot` or `has_bf16_attention`.
  const char* name;
  const char* variant;
  const Kernel* bf16_dot = nullptr;  // a quicker kernel for bf16 weights, which rounds activations
  bool has_bf16_attention = false;   // whether it can run `Scoring::in_bf16`
};

// Returns the tiers of this build that this CPU can run, the fastest first.
std::vector<const Tier*> supported_tiers();

}  // namespace warmlm
