// Attention and the row operations as nodes of MLX's graph. kernels/ops.py is the caller.
#include "attention.h"
#include "plan/bindings.h"
#include "weights/jobs.h"

namespace warmlm {
namespace {

mx::array rms_norm(const Tier& tier, Array x, MaybeArray weight, float eps) {
  return apply(rms_norm_op(tier, x.shape(-1), eps), Role::any_rows, with_optional({x}, weight),
               x.shape());
}

mx::array layer_norm(const Tier& tier, Array x, Array weight, MaybeArray bias, float eps) {
  return apply(layer_norm_op(tier, x.shape(-1), eps), Role::any_rows,
               with_optional({x, weight}, bias), x.shape(), "LayerNormKernel");
}

mx::array elementwise(const Tier& tier, const std::string& name,
                      const std::vector<mx::array>& operands) {
  return apply(function_op(elementwise_function(tier, name)), Role::any_rows, operands,
               operands.at(0).shape(), name);
}

mx::array rope(const Tier& tier, Array x, Array positions, Array frequencies, int head_size,
               bool interleaved, float scale) {
  const Rotation rotation = {head_size, 2 * int(frequencies.size()), interleaved, nullptr};
  return apply(rope_op(tier, rotation, scale), Role::one_row, {x, positions, frequencies},
               x.shape());
}

std::vector<std::string> elementwise_names(const Tier& tier) {
  std::vector<std::string> names;
  for (const NamedFunction* entry = tier.elementwise; entry->name; ++entry) {
    names.push_back(entry->name);
  }
  return names;
}

}  // namespace

void bind_plan(nb::module_& m, nb::class_<Tier>& tier_class) {
  m.attr("MAX_ROTATION_DIMS") = kMaxRotationDims;
  tier_class.def("rms_norm", rms_norm, "x"_a, "weight"_a.none(), "eps"_a)
      .def("layer_norm", layer_norm, "x"_a, "weight"_a, "bias"_a.none(), "eps"_a)
      .def("elementwise", elementwise)
      .def("elementwise_names", elementwise_names)
      .def("rope", rope)
      .def("attend", attend, "queries"_a, "keys"_a, "values"_a, "scale"_a, "causal"_a,
           "mask"_a.none(), "sinks"_a.none(), "in_bf16"_a = false, "in_int16"_a = false)
      .def_prop_ro("has_int16_attention",
                   [](const Tier& tier) { return tier.matmul->attend_in_int16 != nullptr; })
      .def_ro("has_bf16_attention", &Tier::has_bf16_attention);
  nb::module_ plan = m.def_submodule("plan");
  bind_steps(plan);
  bind_nodes(plan);
}

}  // namespace warmlm
