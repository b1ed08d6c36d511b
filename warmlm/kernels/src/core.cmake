# The library `core`: the kernels without MLX or Python, so that tests can cross-compile them.
set(here ${CMAKE_CURRENT_LIST_DIR})
find_package(Threads REQUIRED)

# The compiler may fuse no multiply and add of its own accord: each would round differently in
# different tiles, and a token's result would depend on its batch.
set(arithmetic -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall)

set(core_sources
    attention.cpp pool.cpp row_ops.cpp
    plan/cached_attention.cpp plan/elementwise.cpp plan/indexing.cpp plan/plan.cpp
    plan/products.cpp plan/recurrence.cpp plan/reductions.cpp
    weights/gguf_formats.cpp weights/inputs.cpp weights/matmul.cpp weights/memory.cpp
    weights/mlx_formats.cpp weights/ops.cpp weights/pack.cpp weights/principal.cpp
    weights/weights.cpp)
# These need MLX and Python, and are part of the Python module.
set(module_sources
    module.cpp primitives.cpp row_bindings.cpp
    plan/all_sum.cpp plan/bindings.cpp plan/nodes.cpp weights/bindings.cpp)
list(TRANSFORM core_sources PREPEND ${here}/)
list(TRANSFORM module_sources PREPEND ${here}/)

add_library(core STATIC ${core_sources})
target_compile_options(core PRIVATE ${arithmetic})
target_include_directories(core PUBLIC ${here})
target_link_libraries(core PUBLIC Threads::Threads)

# Compiles tier/PART.cpp over a vector layer, into the table of kernels NAME_PART.
function(add_kernels name part layer)
  set(table ${name}_${part})
  add_library(${table} OBJECT ${here}/tier/${part}.cpp)
  target_compile_definitions(${table} PRIVATE WARMLM_TABLE=${table} WARMLM_VECTOR_LAYER="${layer}")
  target_compile_options(${table} PRIVATE ${arithmetic} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${table}>)
endfunction()
