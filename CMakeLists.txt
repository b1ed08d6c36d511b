# The CPU kernels, for Linux. pyproject.toml installs warmlm without them if this fails.
cmake_minimum_required(VERSION 3.25)
project(warmlm LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include(warmlm/kernels/src/core.cmake)
include(warmlm/kernels/src/tiers.cmake)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
function(ask_python variable)
  execute_process(COMMAND ${Python_EXECUTABLE} ${ARGN} OUTPUT_VARIABLE answer
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} ${answer} PARENT_SCOPE)
endfunction()
ask_python(nanobind_ROOT -m nanobind --cmake_dir)
ask_python(MLX_ROOT -m mlx --cmake-dir)
ask_python(mlx_version -c "print(__import__('mlx.core').core.__version__)")
find_package(nanobind CONFIG REQUIRED)
find_package(MLX CONFIG REQUIRED)

# NB_DOMAIN lets this module take and return MLX's own Python arrays.
nanobind_add_module(_native NB_STATIC NOMINSIZE NB_DOMAIN mlx ${module_sources})
target_link_libraries(_native PRIVATE core mlx)

# Most of a small file's time is its headers, so an install compiles each library as one file.
# A build for development doesn't, so that an edit recompiles little.
if(SKBUILD)
  set_target_properties(core _native nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # These two only pass arguments on. The arithmetic is all in `core`.
  target_compile_options(_native PRIVATE -O1)
  target_compile_options(nanobind-static PRIVATE -O1)
endif()

install(TARGETS _native LIBRARY DESTINATION warmlm/kernels)

# The module binds to one exact mlx. Python checks this file before it loads the module.
file(WRITE ${CMAKE_BINARY_DIR}/_native.mlx-version ${mlx_version})
install(FILES ${CMAKE_BINARY_DIR}/_native.mlx-version DESTINATION warmlm/kernels)
