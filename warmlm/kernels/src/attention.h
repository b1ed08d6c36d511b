// Attention, shared out over the threads. Knows nothing of MLX.
#pragma once

#include <span>
#include <vector>

#include "tier.h"

namespace warmlm {

struct Head {
  KeysAndValues kv;
  std::vector<Query> queries;
  int root = 0;  // the slot of a tree's first token, if the queries have branches
};

// Computes the output of every query. It may modify the `Query` structs.
void attention(const Tier& tier, std::span<Head> heads, Scoring scoring);

}  // namespace warmlm
