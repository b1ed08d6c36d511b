// The plan, attention and the row operations, as Python sees them.
#include "bindings.h"
#include "plan.h"

namespace warmlm {
namespace {

using Halves = nb::ndarray<uint16_t, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Embedding = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using SpanArgument =
    std::tuple<std::vector<int32_t>, int, int, std::vector<std::tuple<Halves, Halves, int>>,
               std::vector<std::tuple<int, Embedding>>>;

void run_plan(Plan& plan, const std::vector<SpanArgument>& arguments,
              std::optional<Logits> logits) {
  std::vector<Span> spans;
  size_t wanted = 0;
  for (const auto& [tokens, position, count, layers, given] : arguments) {
    Span& span = spans.emplace_back(Span{tokens, position, count, {}, {}});
    wanted += count;
    span.given.resize(given.empty() ? 0 : tokens.size());
    for (const auto& [index, embedding] : given) span.given.at(index) = embedding.data();
    for (const auto& [keys, values, base] : layers) {
      if (position < base || position - base + tokens.size() > keys.shape(2)) {
        throw std::invalid_argument("the cache has no room for these positions");
      }
      span.layers.push_back({keys.data(), values.data(), int(keys.shape(1)), int(keys.shape(2)),
                             int(keys.shape(3)), int(values.shape(3)), base});
    }
  }
  if (logits && (logits->shape(0) != wanted || logits->shape(1) != size_t(plan.logits_width()))) {
    throw std::invalid_argument("the logits have the wrong shape");
  }
  nb::gil_scoped_release unlocked;
  plan.run(spans, logits ? logits->data() : nullptr);
}

}  // namespace

void bind_plan(nb::module_& m, nb::class_<Tier>& tier_class) {
  m.attr("HEAD_MULTIPLE") = kHeadMultiple;
  m.attr("MAX_ROTATION_DIMS") = kMaxRotationDims;
  m.def("token", [] { return apply({}, Role::token, {}, {1, 1}, mx::int32); });
  m.def("position", [] { return apply({}, Role::position, {}, {1}, mx::int32); });
  m.def("substitute", [](Array x) { return apply(substitute_op(), Role::cache, {x}, x.shape()); });

  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu_sigmoid", Activation::gelu_sigmoid)
      .value("gelu", Activation::gelu);

  tier_class
      .def(
          "rms_norm",
          [](const Tier& tier, Array x, MaybeArray weight, float eps) {
            return apply(rms_norm_op(tier, x.shape(-1), eps), Role::any_rows,
                         with_optional({x}, weight), x.shape());
          },
          "x"_a, "weight"_a.none(), "eps"_a)
      .def(
          "layer_norm",
          [](const Tier& tier, Array x, Array weight, MaybeArray bias, float eps) {
            return apply(layer_norm_op(tier, eps), Role::one_row, with_optional({x, weight}, bias),
                         x.shape());
          },
          "x"_a, "weight"_a, "bias"_a.none(), "eps"_a)
      .def(
          "activate",
          [](const Tier& tier, Activation kind, Array gate, MaybeArray factor) {
            return apply(activation_op(tier, kind), Role::any_rows, with_optional({gate}, factor),
                         gate.shape());
          },
          "kind"_a, "gate"_a, "factor"_a.none())
      .def("rope",
           [](const Tier& tier, Array x, Array positions, Array frequencies, int head_size,
              bool interleaved, float scale) {
             const Rotation rotation = {head_size, 2 * int(frequencies.size()), interleaved,
                                        nullptr};
             return apply(rope_op(tier, rotation, scale), Role::one_row,
                          {x, positions, frequencies}, x.shape());
           })
      .def("attend", attend, "queries"_a, "keys"_a, "values"_a, "scale"_a, "causal"_a,
           "mask"_a.none(), "sinks"_a.none())
      .def("store",
           [](const Tier& tier, int layer, Array keys, Array values) {
             return apply(store_op(tier, layer), Role::cache, {keys, values}, {1});
           })
      .def(
          "attend_stored",
          [](const Tier& tier, int layer, Array stored, Array queries, MaybeArray sinks,
             int value_size, int window, float scale) {
            return apply(attend_op(tier, layer, window, scale), Role::cache,
                         with_optional({stored, queries}, sinks),
                         with_width(queries.shape(), value_size));
          },
          "layer"_a, "stored"_a, "queries"_a, "sinks"_a.none(), "value_size"_a, "window"_a,
          "scale"_a);

  nb::class_<Plan>(m, "Plan")
      .def(nb::init<const Tier&, const std::vector<mx::array>&, Array>())
      .def_prop_ro("logits_width", &Plan::logits_width)
      .def("run", run_plan, "spans"_a.noconvert(), "logits"_a.noconvert().none());
}

}  // namespace warmlm
