// Which instruction sets this CPU can run.
#pragma once

#include <vector>

#include "jobs.h"

namespace warmlm {

// The fastest first.
std::vector<const Tier*> supported_tiers();

}  // namespace warmlm
