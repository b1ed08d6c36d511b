// The parts of the submodule `plan`, which kernels/plan/ calls.
#pragma once

#include "../bindings.h"

namespace warmlm {

// Wraps a `RowOp`, which Python only passes along.
struct Op {
  RowOp run;
};

// Binds the plan and the operations that its steps can have.
void bind_steps(nb::module_& m);
// Binds what Python needs in order to read MLX's lazy graph.
void bind_nodes(nb::module_& m);

}  // namespace warmlm
