// Packed weights, as Python sees them. kernels/layers.py is the caller.
#include "../bindings.h"

#include "formats.h"
#include "ops.h"

namespace warmlm {
namespace {

using Layer = const std::shared_ptr<Weights>&;

const uint8_t* bytes_of(const std::optional<mx::array>& array) {
  return array ? array->data<uint8_t>() : nullptr;
}

// Returns each format's mode, bits, columns in a block, and bytes in a block.
std::vector<std::tuple<const char*, int, int, int>> formats() {
  std::vector<std::tuple<const char*, int, int, int>> entries;
  for (const Format& format : kFormats) {
    entries.emplace_back(format.mode, format.layout.bits, format.block_columns, format.block_bytes);
  }
  return entries;
}

// `index` counts the entries of `formats`. kernels/formats.py has checked the arrays against it.
std::shared_ptr<Weights> pack(const Tier& tier, int index, int columns, mx::array weight,
                              std::optional<mx::array> scales, std::optional<mx::array> biases,
                              std::vector<float> gains) {
  weight = mx::contiguous(weight);
  if (scales) scales = mx::contiguous(*scales);
  if (biases) biases = mx::contiguous(*biases);
  nb::gil_scoped_release unlocked;
  mx::eval(with_optional(with_optional({weight}, scales), biases));
  const int rows = weight.shape(-2);
  const Source source = {.weights = weight.data<uint8_t>(),
                         .scales = bytes_of(scales),
                         .biases = bytes_of(biases),
                         .affine_type = biases ? float_type(*biases) : Float::f16,
                         .count = int(weight.size() / rows / weight.shape(-1)),
                         .rows = rows,
                         .columns = columns};
  return std::make_shared<Weights>(tier, kFormats[index], source, std::move(gains));
}

mx::array embed(Layer weights, Array ids) {
  return apply(EmbeddingOp{weights}, Role::one_row, {ids},
               with_width(ids.shape(), weights->columns));
}

mx::array linear(Layer weights, Array x, MaybeArray bias) {
  return apply(LinearOp{weights}, Role::one_row, with_optional({x}, bias),
               with_width(x.shape(), weights->rows));
}

mx::array route(Layer weights, Array x, Array experts, MaybeArray bias) {
  return apply(ExpertsOp{weights}, Role::one_row, with_optional({x, experts}, bias),
               with_width(x.shape(), experts.shape(-1) * weights->rows));
}

mx::array per_head(Layer weights, Array x) {
  return apply(PerHeadOp{weights}, Role::one_row, {x},
               with_width(x.shape(), weights->count * weights->rows));
}

mx::array transposed_per_head(Layer weights, Array x) {
  return apply(TransposedPerHeadOp{weights}, Role::one_row, {x},
               with_width(x.shape(), weights->count * weights->columns));
}

}  // namespace

void bind_weights(nb::module_& m, nb::class_<Tier>& tier_class) {
  nb::class_<Weights>(m, "Weights")
      .def_prop_ro("nbytes", &Weights::bytes)
      .def_ro("columns", &Weights::columns)
      .def("embed", embed)
      .def("linear", linear, "x"_a, "bias"_a.none())
      .def("route", route, "x"_a, "experts"_a, "bias"_a.none())
      .def("per_head", per_head)
      .def("transposed_per_head", transposed_per_head);
  m.def("formats", formats);
  tier_class.def("pack", pack, "format"_a, "columns"_a, "weight"_a, "scales"_a.none(),
                 "biases"_a.none(), "gains"_a);
}

}  // namespace warmlm
