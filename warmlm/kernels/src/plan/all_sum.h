// The step of a plan that joins the ranks of a tensor-parallel model.
#pragma once

#include "../primitives.h"

namespace warmlm {

// Adds up the rows of every machine in the group.
RowOp all_sum_op(const Tier& tier, mx::distributed::Group group);

}  // namespace warmlm
