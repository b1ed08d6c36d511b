// What the parts of the Python module share. The Python callers check shapes and types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "primitives.h"

namespace warmlm {

namespace nb = nanobind;
using namespace nb::literals;

using Array = const mx::array&;
using MaybeArray = const std::optional<mx::array>&;

inline mx::Shape with_width(mx::Shape shape, int width) {
  shape.back() = width;
  return shape;
}

inline std::vector<mx::array> with_optional(std::vector<mx::array> inputs, MaybeArray last) {
  if (last) inputs.push_back(*last);
  return inputs;
}

void bind_weights(nb::module_& m);
void bind_plan(nb::module_& m, nb::class_<Tier>& tier_class);

}  // namespace warmlm
