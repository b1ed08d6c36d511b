// The plan and its steps, as Python sees them. Tuples stand for the structs of the headers.
#include "bindings.h"

#include "ops.h"
#include "recurrence.h"

namespace warmlm {
namespace {

template <class T, int Axes>
using Host = nb::ndarray<T, nb::ndim<Axes>, nb::c_contig, nb::device::cpu>;
template <class... Fields>
using Tuples = std::vector<std::tuple<Fields...>>;

using Numbers = Host<const float, 1>;
using VectorArguments = std::tuple<Host<uint16_t, 4>, int, int>;
using RecurrentArguments = Tuples<Host<float, 1>, Host<float, 2>, int, bool, bool>;

template <class Struct, class... Fields>
std::vector<Struct> structs(const Tuples<Fields...>& tuples) {
  std::vector<Struct> result;
  for (const auto& fields : tuples) {
    result.push_back(std::apply([](const auto&... each) { return Struct{each...}; }, fields));
  }
  return result;
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

CachedVectors cached_vectors(const VectorArguments& arguments) {
  const auto& [array, size, bits] = arguments;
  return {array.data(), int(array.shape(3)), size, bits};
}

// This and a span point into the arrays, which the caller keeps alive.
AttentionCache attention_cache(const VectorArguments& keys, const VectorArguments& values,
                               int base) {
  const int heads = std::get<0>(keys).shape(1);
  const int slots = std::get<0>(keys).shape(2);
  return {cached_vectors(keys), cached_vectors(values), heads, slots, base};
}

Span make_span(std::vector<int32_t> tokens, int position, int wanted,
               std::vector<AttentionCache> attention, const RecurrentArguments& recurrent) {
  const size_t count = tokens.size();
  require(wanted >= 0 && size_t(wanted) <= count, "more logits are wanted than there are tokens");
  Span span = {.tokens = std::move(tokens), .position = position, .wanted = wanted};
  span.attention = std::move(attention);
  for (const AttentionCache& cache : span.attention) {
    const bool fits = position >= cache.base && position - cache.base + int(count) <= cache.slots;
    require(fits, "the cache has no room for these positions");
  }
  for (const auto& [state, journal, journaled, settles, undoable] : recurrent) {
    const bool fits = !undoable || (settles ? 0 : journaled) + count <= journal.shape(0);
    require(fits, "the journal has no room for these tokens");
    span.recurrent.push_back({state.data(), journal.data(), journaled, settles, undoable});
  }
  return span;
}

void set_embedding(Span& span, size_t index, Numbers embedding) {
  span.embeddings.resize(span.tokens.size());
  span.embeddings.at(index) = {embedding.data(), embedding.size()};
}

void set_sections(Span& span, Host<const int32_t, 2> sections) {
  const bool fits = sections.shape(0) == span.tokens.size() && sections.shape(1) == 3;
  require(fits, "each token needs three positions");
  span.sections = {sections.data(), sections.data() + sections.size()};
}

void set_blocks(Span& span, const Tuples<int, int>& blocks, bool in_full_layers) {
  span.blocks = structs<BidirectionalBlock>(blocks);
  span.blocks_in_full_layers = in_full_layers;
  for (const BidirectionalBlock& block : span.blocks) {
    require(block.end <= span.position + std::ssize(span.tokens), "a block ends after its span");
  }
}

void set_depths(Span& span, std::vector<int32_t> depths) {
  require(depths.size() == span.tokens.size(), "each token needs a depth");
  require(span.wanted == std::ssize(depths), "every token of a tree needs logits");
  require(span.recurrent.empty(), "a recurrent state can't branch");
  for (size_t index = 0; index < depths.size(); ++index) {
    const bool fits =
        index ? 0 < depths[index] && depths[index] <= depths[index - 1] + 1 : !depths[0];
    require(fits, "a tree must be in depth-first order");
  }
  span.depths = std::move(depths);
}

void construct_plan(Plan* plan,
                    const Tuples<int, int, size_t, bool, std::optional<Numbers>>& buffers,
                    const Tuples<Op, Tuples<int, int, int>, int>& steps, size_t cache_steps,
                    std::vector<int> carried, size_t group_steps) {
  Schedule schedule = {{}, {}, cache_steps, std::move(carried), group_steps};
  for (const auto& [width, stride, place, late, constant] : buffers) {
    Buffer& buffer = schedule.buffers.emplace_back(Buffer{width, stride, place, late, {}});
    if (constant) buffer.constant.assign(constant->data(), constant->data() + constant->size());
  }
  for (const auto& [op, inputs, output] : steps) {
    schedule.steps.push_back({op.run, structs<Columns>(inputs), output});
  }
  new (plan) Plan(std::move(schedule));
}

void run_plan(Plan& plan, const std::vector<Span>& spans, std::optional<Host<float, 2>> logits,
              int part, int parts) {
  require(0 <= part && part < parts, "there is no such part");
  size_t wanted = 0;
  for (const Span& span : spans) wanted += span.wanted;
  if (logits) {
    const bool fits = logits->shape(0) == wanted && int(logits->shape(1)) == plan.logits_width();
    require(fits, "the logits have the wrong shape");
  }
  nb::gil_scoped_release unlocked;
  plan.run(spans, logits ? logits->data() : nullptr, part, parts);
}

// Binds a function that makes a `RowOp` of plain arguments.
template <class... Arguments>
void bind_op(nb::module_& m, const char* name, RowOp (*make)(Arguments...)) {
  m.def(name, [make](Arguments... arguments) { return Op{make(arguments...)}; });
}

void bind_ops(nb::module_& m) {
  nb::class_<Op>(m, "Op").def_prop_ro("product_inputs",
                                      [](const Op& op) { return product_inputs(op.run); });
  bind_op(m, "take", take_op);
  bind_op(m, "put", put_op);
  bind_op(m, "rank", rank_op);
  bind_op(m, "substitute", substitute_op);
  bind_op(m, "reduce", reduce_op);
  bind_op(m, "softmax", softmax_op);
  bind_op(m, "store", store_op);
  bind_op(m, "attend_within_spans", attend_within_spans_op);
  bind_op(m, "recurrent", recurrent_op);
  m.def("copy",
        [](const Tuples<int, int, int>& runs) { return Op{copy_op(structs<Columns>(runs))}; });
  m.def("fused", [](const Tier& tier, const Tuples<std::vector<int>, bool>& accesses,
                    const Tuples<std::string, std::vector<int>>& calls, int addends) {
    return Op{fused_op(tier, structs<Access>(accesses), structs<Call>(calls), addends)};
  });
  m.def("products", [](const Tuples<Op, int, int, int>& layers) {
    std::vector<ProductPart> parts;
    for (const auto& [op, offset, width, bias] : layers)
      parts.push_back({op.run, offset, width, bias});
    return Op{products_op(std::move(parts))};
  });
  m.def("attend", [](const Tier& tier, int layer, int window, float scale, float cap, bool in_bf16,
                     bool latent) {
    return Op{attend_op(tier, layer, window, {scale, cap, in_bf16}, latent)};
  });
}

void bind_recurrences(nb::module_& m) {
  m.attr("MAX_TAPS") = kMaxTaps;
  nb::class_<Recurrence>(m, "Recurrence")
      .def_prop_ro("state_size", &Recurrence::state_size)
      .def_prop_ro("journal_width", &Recurrence::journal_width)
      .def("apply", [](const Recurrence& recurrence, Host<float, 1> state, Host<float, 2> journal) {
        recurrence.apply(state.data(), journal.data(), journal.shape(0));
      });
  m.def("convolution", [](const Tier& tier, Host<const float, 2> weights, bool silu) {
    return convolution(tier, {weights.data(), weights.data() + weights.size()},
                       weights.shape(1) - 1, silu);
  });
  m.def("linear_attention", [](const Tier& tier, int heads, int key_heads, int key_size,
                               int value_size, int decays, bool delta_rule) {
    return linear_attention(tier, {heads, key_heads, key_size, value_size, decays, delta_rule});
  });
  m.def("elementwise_scan", elementwise_scan);
}

}  // namespace

void bind_steps(nb::module_& m) {
  m.attr("TOKEN_INPUTS") = int(kTokenInputs);
  bind_ops(m);
  bind_recurrences(m);
  nb::class_<Span>(m, "Span")
      .def_rw("adapter", &Span::adapter)
      .def("set_embedding", set_embedding, "index"_a, "embedding"_a.noconvert())
      .def("set_sections", set_sections)
      .def("set_blocks", set_blocks)
      .def("set_depths", set_depths);
  nb::class_<AttentionCache> opaque(m, "AttentionCache");
  m.def("attention_cache", attention_cache, "keys"_a.noconvert(), "values"_a.noconvert(), "base"_a);
  m.def("span", make_span, "tokens"_a, "position"_a, "wanted"_a, "attention"_a,
        "recurrent"_a.noconvert());
  nb::class_<Plan>(m, "Plan")
      .def("__init__", construct_plan)
      .def("run", run_plan, "spans"_a, "logits"_a.noconvert().none(), "part"_a = 0, "parts"_a = 1);
}

}  // namespace warmlm
