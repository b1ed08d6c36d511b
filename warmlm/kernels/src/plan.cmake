# The sources of attention, the row operations and the plan.

# These need neither MLX nor Python.
set(row_sources attention.cpp row_ops.cpp plan/cached_attention.cpp plan/elementwise.cpp
                plan/indexing.cpp plan/plan.cpp plan/products.cpp plan/recurrence.cpp
                plan/reductions.cpp)
# These are part of the Python module.
set(row_module_sources primitives.cpp row_bindings.cpp plan/all_sum.cpp plan/bindings.cpp
                       plan/nodes.cpp)
