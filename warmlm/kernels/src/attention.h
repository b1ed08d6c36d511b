// Attention, shared out over the threads. Knows nothing of MLX.
#pragma once

#include <span>
#include <vector>

#include "tier.h"

namespace warmlm {

struct Head {
  KeysAndValues kv;
  std::vector<Query> queries;
};

// It may change the heads' queries.
void attention(const Tier& tier, std::span<Head> heads, Scoring scoring);

}  // namespace warmlm
