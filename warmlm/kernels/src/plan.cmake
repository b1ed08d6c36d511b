# The sources of attention, the row operations and the plan.
set(row_sources attention.cpp row_ops.cpp)  # without MLX or Python
set(row_module_sources plan.cpp plan_bindings.cpp primitives.cpp)  # with them
