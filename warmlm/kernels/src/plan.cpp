#include "plan.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <unordered_map>

#include "mlx/distributed/primitives.h"

namespace warmlm {
namespace {

// Whole cache lines, and an odd number, so that rows don't fall into the same cache sets.
size_t stride_for(int width) { return ((width + 15) / 16 | 1) * 16; }

[[noreturn]] void refuse(const std::string& what) { throw std::invalid_argument(what); }

bool keeps_order(const mx::Transpose& transpose, const mx::Shape& shape) {
  auto axes = transpose.state();
  std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
  return std::ranges::is_sorted(axes);
}

// Where a part of `whole` begins, given its first index on each axis. It must be one run.
int offset_of_part(const mx::Shape& whole, const mx::Shape& part, const mx::Shape& starts) {
  int offset = 0, stride = 1;
  bool cut = false;
  for (size_t axis = whole.size(); axis-- > 0; stride *= whole[axis]) {
    if (cut && part[axis] != 1) refuse("a slice of each head");
    cut |= part[axis] != whole[axis];
    offset += starts[axis] * stride;
  }
  return offset;
}

// The other machine's rows, in a group of two. That is one trip over the network, where a ring's
// sum is two. Both send before either receives, so `own` must fit the sockets' buffers.
mx::array swap(const mx::array& own, const mx::distributed::Group& group) {
  mx::async_eval({mx::distributed::send(own, 1 - group.rank(), group)});
  return mx::distributed::recv_like(own, 1 - group.rank(), group);
}

// Adds up the rows of every machine in the group. They go in pieces: for larger ones the ring's
// threads, which spin, starve each other of a core.
RowOp all_sum_op(const Tier& tier, mx::distributed::Group group) {
  constexpr size_t kSwapBytes = 64 << 10, kSumBytesEach = 256 << 10;
  return [=, &tier](const std::vector<Rows>& in, Rows out, const Batch& batch) {
    const size_t width = out.width, row_bytes = width * sizeof(float);
    const bool swaps = group.size() == 2 && row_bytes <= kSwapBytes;
    const int most =
        std::max<size_t>(1, (swaps ? kSwapBytes : group.size() * kSumBytesEach) / row_bytes);
    for (int first = 0; first < batch.rows; first += most) {
      const int rows = std::min(most, batch.rows - first);
      mx::array own(mx::allocator::malloc(rows * row_bytes), {rows, out.width}, mx::float32);
      for (int row = 0; row < rows; ++row)
        std::copy_n(in[0][first + row], width, own.data<float>() + row * width);
      mx::array got = swaps ? swap(own, group) : mx::distributed::all_sum(own, group);
      got.eval();
      for (int row = 0; row < rows; ++row) {
        const float* part = got.data<float>() + row * width;
        if (swaps) {
          tier.combine(Arithmetic::add, in[0][first + row], part, out[first + row], width);
        } else {
          std::copy_n(part, width, out[first + row]);
        }
      }
    }
  };
}

}  // namespace

class Plan::Recorder {
 public:
  Recorder(Plan& plan, const Tier& tier) : plan_(plan), tier_(tier) {}

  Value value_of(const mx::array& array) {
    if (auto known = values_.find(array.id()); known != values_.end()) return known->second;
    return values_[array.id()] = varies(array) ? record(array) : constant(array);
  }

 private:
  static const RowKernel* kernel_of(const mx::array& array) {
    return dynamic_cast<const RowKernel*>(&array.primitive());
  }

  bool varies(const mx::array& array) {
    if (!array.has_primitive()) return false;
    if (auto known = varies_.find(array.id()); known != varies_.end()) return known->second;
    const RowKernel* kernel = kernel_of(array);
    return varies_[array.id()] =
               (kernel && (kernel->role == Role::token || kernel->role == Role::position)) ||
               std::ranges::any_of(array.inputs(), [&](auto& input) { return varies(input); });
  }

  Value constant(const mx::array& array) {
    if (array.dtype() != mx::float32 || array.size() == 0) refuse("a constant that is not f32");
    kept_.push_back(array);  // its id must not be reused once evaluating drops the graph behind it
    mx::array flat = mx::contiguous(array);
    flat.eval();
    const int width = flat.size();
    plan_.buffers_.push_back({width, -1, 0, {flat.data<float>(), flat.data<float>() + width}});
    return {int(plan_.buffers_.size()) - 1, 0, width};
  }

  Value step(RowOp op, const mx::array& array) {
    std::vector<Value> inputs;
    for (const mx::array& input : array.inputs()) inputs.push_back(value_of(input));
    for (const Value& input : inputs) plan_.buffers_[input.buffer].last_use = plan_.steps_.size();
    const int output = plan_.buffers_.size(), width = array.size();
    plan_.buffers_.push_back({width, -1, 0, {}});
    plan_.steps_.push_back({std::move(op), std::move(inputs), output});
    return {output, 0, width};
  }

  Value record(const mx::array& array) {
    if (const RowKernel* kernel = kernel_of(array)) {
      if (kernel->role == Role::token) return {kTokens, 0, 1};
      if (kernel->role == Role::position) return {kPositions, 0, 1};
      if (kernel->role == Role::one_row && array.size() != size_t(array.shape(-1))) {
        refuse("several rows for one token");
      }
      return step(kernel->op, array);
    }
    static const std::map<std::string, Arithmetic> kArithmetic = {
        {"Add", Arithmetic::add},
        {"Multiply", Arithmetic::multiply},
        {"Divide", Arithmetic::divide}};
    const std::string name = array.primitive().name();
    if (kArithmetic.contains(name) && array.dtype() == mx::float32) {
      return step(arithmetic_op(tier_, kArithmetic.at(name)), array);
    }
    if (name == "Sum AllReduce" && array.dtype() == mx::float32) {
      const auto& group = ((const mx::distributed::AllReduce&)array.primitive()).group();
      const Value sum = step(all_sum_op(tier_, group), array);
      plan_.group_steps_ = plan_.steps_.size();
      return sum;
    }
    if (name == "Concatenate" && array.size() == size_t(array.shape(-1)))
      return step(join_op(), array);
    const int offset = offset_in_input(array, name);
    const Value whole = value_of(array.inputs()[0]);
    return {whole.buffer, whole.offset + offset, int(array.size())};
  }

  // For an operation that only renames elements of its input.
  static int offset_in_input(const mx::array& array, const std::string& name) {
    static const std::set<std::string> kRenaming = {
        "Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims", "Broadcast", "Contiguous"};
    const mx::array& input = array.inputs()[0];
    const mx::Primitive& primitive = array.primitive();
    if (kRenaming.contains(name) && array.size() == input.size()) return 0;
    if (name == "Transpose" && keeps_order((const mx::Transpose&)primitive, input.shape()))
      return 0;
    if (name == "Slice") {
      auto [starts, ends, steps] = ((const mx::Slice&)primitive).state();
      if (std::ranges::any_of(steps, [](int step) { return step != 1; })) refuse("a strided slice");
      return offset_of_part(input.shape(), array.shape(), starts);
    }
    if (name == "Split") {
      auto [cuts, axis] = ((const mx::Split&)primitive).state();
      mx::Shape starts(input.ndim(), 0);
      if (int part = array.sibling_position()) starts[axis] = cuts[part - 1];
      return offset_of_part(input.shape(), array.shape(), starts);
    }
    refuse(name);
  }

  Plan& plan_;
  const Tier& tier_;
  std::unordered_map<uintptr_t, Value> values_;
  std::unordered_map<uintptr_t, bool> varies_;
  std::vector<mx::array> kept_;
};

Plan::Plan(const Tier& tier, const std::vector<mx::array>& stores, const mx::array& logits)
    : buffers_{{1, -1, 0, {}}, {1, -1, 0, {}}} {
  Recorder recorder(*this, tier);
  for (const mx::array& store : stores) recorder.value_of(store);
  cache_steps_ = steps_.size();
  const Value result = recorder.value_of(logits);
  logits_ = result.buffer;
  if (steps_.size() == cache_steps_ || steps_.back().output != logits_ ||
      result.width != logits_width()) {
    refuse("logits that are a part of another value");
  }
  place_buffers();
}

// A step's output takes the place of an earlier one of its width that nothing reads any more.
void Plan::place_buffers() {
  std::vector<int> tenants;
  auto place = [&](int index, int now) {
    Buffer& buffer = buffers_[index];
    if (now < int(cache_steps_) && buffer.last_use >= int(cache_steps_)) carried_.push_back(index);
    for (int& tenant : tenants) {
      if (buffers_[tenant].width == buffer.width && buffers_[tenant].last_use < now) {
        buffer.place = buffers_[std::exchange(tenant, index)].place;
        return;
      }
    }
    buffer.place = std::exchange(arena_width_, arena_width_ + stride_for(buffer.width));
    tenants.push_back(index);
  };
  place(kTokens, -1), place(kPositions, -1);
  for (size_t i = 0; i + 1 < steps_.size(); ++i) place(steps_[i].output, i);
}

void Plan::run(const std::vector<Span>& spans, float* logits) {
  size_t rows = 0;
  for (const Span& span : spans) rows += span.tokens.size();
  if (arena_.size() < rows * arena_width_ + 16)
    arena_ = std::vector<float>(rows * arena_width_ + 16);
  float* const arena = arena_.data() + -uintptr_t(arena_.data()) % 64 / sizeof(float);
  auto rows_of = [&](int index) -> Rows {
    Buffer& buffer = buffers_[index];
    if (index == logits_) return {logits, size_t(buffer.width), buffer.width};
    if (!buffer.constant.empty()) return {buffer.constant.data(), 0, buffer.width};
    return {arena + buffer.place * rows, stride_for(buffer.width), buffer.width};
  };

  std::vector<Token> tokens;
  std::vector<int> wanted;
  for (const Span& span : spans) {
    for (int i = 0, count = span.tokens.size(); i < count; ++i) {
      const int row = tokens.size(), position = span.position + i;
      std::memcpy(rows_of(kTokens)[row], &span.tokens[i], sizeof(float));
      std::memcpy(rows_of(kPositions)[row], &position, sizeof(float));
      tokens.push_back(
          {position, span.layers.data(), span.given.empty() ? nullptr : span.given[i]});
      if (i >= count - span.wanted) wanted.push_back(row);
    }
  }

  std::vector<Rows> inputs;
  auto run_steps = [&](size_t first, size_t end) {
    for (size_t i = first; i < end && !tokens.empty(); ++i) {
      inputs.clear();
      for (const Value& value : steps_[i].inputs) {
        const Rows whole = rows_of(value.buffer);
        inputs.push_back({whole.data + value.offset, whole.stride, value.width});
      }
      steps_[i].op(inputs, rows_of(steps_[i].output), {int(tokens.size()), tokens.data()});
    }
  };
  run_steps(0, cache_steps_);
  for (size_t i = 0; i < wanted.size(); ++i) {
    tokens[i] = tokens[wanted[i]];
    for (int index : carried_) {
      const Rows buffer = rows_of(index);
      std::memmove(buffer[i], buffer[wanted[i]], buffer.width * sizeof(float));
    }
  }
  tokens.resize(wanted.size());
  run_steps(cache_steps_, logits ? steps_.size() : group_steps_);
}

}  // namespace warmlm
