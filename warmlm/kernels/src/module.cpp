// The Python module. kernels/ops.py checks shapes and types before it calls these.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "plan.h"
#include "pool.h"
#include "tiers.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace warmlm;

namespace {

using Array = const mx::array&;
using MaybeArray = const std::optional<mx::array>&;
using Layer = const std::shared_ptr<Weights>&;
using Halves = nb::ndarray<uint16_t, nb::ndim<4>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Embedding = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using SpanArgument =
    std::tuple<std::vector<int32_t>, int, int, std::vector<std::tuple<Halves, Halves, int>>,
               std::vector<std::tuple<int, Embedding>>>;

mx::Shape with_width(mx::Shape shape, int width) {
  shape.back() = width;
  return shape;
}

std::vector<mx::array> with_optional(std::vector<mx::array> inputs, MaybeArray last) {
  if (last) inputs.push_back(*last);
  return inputs;
}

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

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);
  m.attr("HEAD_MULTIPLE") = kHeadMultiple;
  m.attr("MAX_ROTATION_DIMS") = kMaxRotationDims;
  m.def("tiers", supported_tiers, nb::rv_policy::reference);
  m.def("set_threads", set_threads, nb::call_guard<nb::gil_scoped_release>());
  m.def("token", [] { return apply({}, Role::token, {}, {1, 1}, mx::int32); });
  m.def("position", [] { return apply({}, Role::position, {}, {1}, mx::int32); });
  m.def("substitute", [](Array x) { return apply(substitute_op(), Role::cache, {x}, x.shape()); });

  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu_sigmoid", Activation::gelu_sigmoid)
      .value("gelu", Activation::gelu);

  nb::class_<Weights>(m, "Weights")
      .def_prop_ro("nbytes", &Weights::bytes)
      .def_prop_ro("columns", [](const Weights& weights) { return weights.format.columns; })
      .def("embed",
           [](Layer weights, Array ids) {
             return apply(embedding_op(weights), Role::one_row, {ids},
                          with_width(ids.shape(), weights->format.columns));
           })
      .def(
          "linear",
          [](Layer weights, Array x, MaybeArray bias) {
            return apply(linear_op(weights), Role::one_row, with_optional({x}, bias),
                         with_width(x.shape(), weights->rows));
          },
          "x"_a, "bias"_a.none())
      .def("route", [](Layer weights, Array x, Array experts) {
        return apply(experts_op(weights), Role::one_row, {x, experts},
                     with_width(x.shape(), weights->rows));
      });

  nb::class_<Tier>(m, "Tier")
      .def_ro("name", &Tier::name)
      .def("pack", pack, "weight"_a, "scales"_a.none(), "biases"_a.none(), "bits"_a, "group"_a)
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
