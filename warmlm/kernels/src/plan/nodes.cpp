// Lets Python read MLX's lazy graph, and add nodes that only a plan can compute.
#include <map>

#include "all_sum.h"
#include "bindings.h"
#include "mlx/distributed/primitives.h"

namespace warmlm {
namespace {

class Placeholder : public mx::UnaryPrimitive {
 public:
  Placeholder(std::string name, std::vector<double> parameters)
      : UnaryPrimitive(mx::default_stream(mx::Device::cpu)),
        parameters(std::move(parameters)),
        name_(std::move(name)) {}

  void eval_cpu(const std::vector<mx::array>&, mx::array&) override { refuse(); }
  void eval_gpu(const std::vector<mx::array>&, mx::array&) override { refuse(); }
  const char* name() const override { return name_.c_str(); }

  const std::vector<double> parameters;

 private:
  [[noreturn]] static void refuse() {
    throw std::invalid_argument("it reads a value that is only known when the plan runs");
  }

  std::string name_;
};

mx::array placeholder(std::string name, std::vector<mx::array> inputs,
                      const std::vector<int>& shape, mx::Dtype dtype,
                      std::vector<double> parameters) {
  auto primitive = std::make_shared<Placeholder>(std::move(name), std::move(parameters));
  return {mx::Shape(shape.begin(), shape.end()), dtype, std::move(primitive), std::move(inputs)};
}

// Converts a primitive's state: an integer, a sequence of them, or a tuple of those.
template <class State>
nb::object to_python(const State& state) {
  if constexpr (requires { state.begin(); }) {
    return nb::cast(std::vector<int>(state.begin(), state.end()));
  } else if constexpr (requires { std::get<0>(state); }) {
    return std::apply([](auto&... parts) { return nb::make_tuple(to_python(parts)...); }, state);
  } else {
    return nb::int_(int(state));
  }
}

template <class Kind>
nb::object state_of(Array array) {
  return to_python(static_cast<const Kind&>(array.primitive()).state());
}

nb::object state_of_split(Array array) {
  return nb::make_tuple(state_of<mx::Split>(array), array.sibling_position());
}

// The primitives whose parameters a plan needs. They go by name, since MLX exports few of their
// types.
const std::map<std::string_view, nb::object (*)(Array)> kStateReaders = {
    {"ArgPartition", state_of<mx::ArgPartition>},
    {"ArgReduce", state_of<mx::ArgReduce>},
    {"ArgSort", state_of<mx::ArgSort>},
    {"Concatenate", state_of<mx::Concatenate>},
    {"Gather", state_of<mx::Gather>},
    {"GatherAxis", state_of<mx::GatherAxis>},
    {"Max", state_of<mx::Reduce>},
    {"Min", state_of<mx::Reduce>},
    {"Pad", state_of<mx::Pad>},
    {"Partition", state_of<mx::Partition>},
    {"Prod", state_of<mx::Reduce>},
    {"ScatterAxis", state_of<mx::ScatterAxis>},
    {"Slice", state_of<mx::Slice>},
    {"SliceUpdate", state_of<mx::SliceUpdate>},
    {"SliceUpdate Prod", state_of<mx::SliceUpdate>},
    {"Sort", state_of<mx::Sort>},
    {"Split", state_of_split},
    {"Sum", state_of<mx::Reduce>},
    {"Transpose", state_of<mx::Transpose>},
};

nb::object parameters_of(Array array) {
  const mx::Primitive& primitive = array.primitive();
  if (auto* ours = dynamic_cast<const Placeholder*>(&primitive)) return nb::cast(ours->parameters);
  if (auto* kernel = dynamic_cast<const RowKernel*>(&primitive)) {
    return nb::make_tuple(Op{kernel->op}, kernel->role == Role::any_rows);
  }
  const auto reader = kStateReaders.find(primitive.name());
  return reader == kStateReaders.end() ? nb::none() : reader->second(array);
}

// Gives the primitive's name, its inputs and its parameters. An array of data has the name "".
nb::tuple describe(Array array) {
  if (!array.has_primitive()) return nb::make_tuple("", nb::list(), nb::none());
  const std::vector<mx::array>& inputs = array.inputs();
  return nb::make_tuple(array.primitive().name(), nb::cast(inputs, nb::rv_policy::copy),
                        parameters_of(array));
}

Op all_sum(const Tier& tier, Array array) {
  const auto& reduce = static_cast<const mx::distributed::AllReduce&>(array.primitive());
  return {all_sum_op(tier, reduce.group())};
}

}  // namespace

void bind_nodes(nb::module_& m) {
  m.def("placeholder", placeholder);
  m.def("identify", [](Array array) { return array.id(); });
  m.def("describe", describe);
  m.def("all_sum", all_sum);
}

}  // namespace warmlm
