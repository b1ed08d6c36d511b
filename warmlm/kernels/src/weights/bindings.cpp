// Packed weights, as Python sees them. kernels/layers.py is the caller.
#include "../bindings.h"

#include "ops.h"

namespace warmlm {
namespace {

using Layer = const std::shared_ptr<Weights>&;

std::shared_ptr<Weights> pack(const Tier& tier, Array weight, MaybeArray scales, MaybeArray biases,
                              int bits, int group) {
  std::vector<mx::array> parts = with_optional(with_optional({weight}, scales), biases);
  for (mx::array& part : parts) part = mx::contiguous(part);
  nb::gil_scoped_release unlocked;
  mx::eval(parts);
  const int rows = weight.shape(-2), stored = weight.shape(-1);
  return std::make_shared<Weights>(
      tier, Source{parts[0].data<void>(), bits ? parts[1].data<void>() : nullptr,
                   bits ? parts[2].data<void>() : nullptr, bits, group, float_type(parts.back()),
                   int(weight.size() / rows / stored), rows, bits ? stored * 32 / bits : stored});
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

}  // namespace

void bind_weights(nb::module_& m, nb::class_<Tier>& tier_class) {
  nb::class_<Weights>(m, "Weights")
      .def_prop_ro("nbytes", &Weights::bytes)
      .def_ro("columns", &Weights::columns)
      .def("embed", embed)
      .def("linear", linear, "x"_a, "bias"_a.none())
      .def("route", route, "x"_a, "experts"_a, "bias"_a.none())
      .def("per_head", per_head);
  tier_class.def("pack", pack, "weight"_a, "scales"_a.none(), "biases"_a.none(), "bits"_a,
                 "group"_a);
}

}  // namespace warmlm
