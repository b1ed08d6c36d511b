#include "recurrence.h"

#include <numeric>

#include "../scratch.h"

namespace warmlm {
namespace {

constexpr int kChannelsAPart = 1024;

// Returns some columns of `rows`, or nothing if it has no data.
Rows columns_of(Rows rows, int start, int width) {
  return {rows.data ? rows.data + start : nullptr, rows.stride, width};
}

// Returns the inputs that a journal holds side by side.
std::vector<Rows> journal_inputs(const Recurrence& recurrence, float* journal) {
  std::vector<Rows> inputs;
  const size_t stride = recurrence.journal_width();
  for (int width : recurrence.widths) {
    inputs.push_back({journal, stride, width});
    journal += width;
  }
  return inputs;
}

// One sequence's share of a step.
struct Work {
  RecurrentCache cache;
  std::vector<Rows> journal, inputs;
  Rows output;
  int rows;
};

void advance_part(const Recurrence& recurrence, const Work& work, StatePart part) {
  const RecurrentCache& cache = work.cache;
  if (cache.settles) recurrence.advance(part, work.journal, {}, cache.journaled);
  if (cache.undoable) {
    thread_local Scratch scratch;
    float* copy = scratch.get<float>(recurrence.part_size);
    std::copy_n(part.data, recurrence.part_size, copy);
    part.data = copy;
  }
  if (!cache.settles) recurrence.advance(part, work.journal, {}, cache.journaled);
  recurrence.advance(part, work.inputs, work.output, work.rows);
}

void append_to_journal(const Work& work) {
  const int first = work.cache.settles ? 0 : work.cache.journaled;
  for (size_t i = 0; i < work.inputs.size(); ++i) {
    for (int row = 0; row < work.rows; ++row) {
      std::copy_n(work.inputs[i][row], work.inputs[i].width, work.journal[i][first + row]);
    }
  }
}

}  // namespace

int Recurrence::journal_width() const { return std::reduce(widths.begin(), widths.end()); }

void Recurrence::apply(float* state, float* journal, int rows) const {
  const std::vector<Rows> inputs = journal_inputs(*this, journal);
  for (int part = 0; part < parts; ++part) {
    advance({part, state + size_t(part) * part_size}, inputs, {}, rows);
  }
}

Recurrence convolution(const Tier& tier, const std::vector<float>& weights, int taps, bool silu) {
  const int terms = taps + 1;
  const int channels = weights.size() / terms;
  const int parts = divide_up(channels, kChannelsAPart);
  const int stride = divide_up(divide_up(channels, parts), tier.lanes) * tier.lanes;
  std::vector<float> by_part(size_t(parts) * terms * stride);  // [part][term][channel]
  for (int channel = 0; channel < channels; ++channel) {
    for (int term = 0; term < terms; ++term) {
      const int row = channel / stride * terms + term;
      by_part[row * stride + channel % stride] = weights[channel * terms + term];
    }
  }
  auto advance = [=, &tier](StatePart part, Inputs in, Rows output, int rows) {
    const int start = part.index * stride;
    const int width = std::min(stride, channels - start);
    tier.convolve({part.data, &by_part[start * terms], taps, stride,
                   columns_of(in[0], start, width), columns_of(output, start, width), silu, rows});
  };
  return {parts, (taps - 1) * stride, {channels}, advance};
}

Recurrence linear_attention(const Tier& tier, LinearAttentionShape shape) {
  const int vectors = std::min(kMaxStateVectors, divide_up(shape.value_size, tier.lanes));
  const int columns = vectors * tier.lanes;
  const int parts_a_head = divide_up(shape.value_size, columns);
  auto advance = [=, &tier](StatePart part, Inputs in, Rows output, int rows) {
    const int head = part.index / parts_a_head;
    const int key_start = head / (shape.heads / shape.key_heads) * shape.key_size;
    const int column = part.index % parts_a_head * columns;
    const int value_start = head * shape.value_size + column;
    const int width = std::min(columns, shape.value_size - column);
    tier.attend_linearly({
        .state = part.data,
        .vectors = vectors,
        .queries = columns_of(in[0], key_start, shape.key_size),
        .keys = columns_of(in[1], key_start, shape.key_size),
        .values = columns_of(in[2], value_start, width),
        .decays = columns_of(in[3], head * shape.decays, shape.decays),
        .strengths = shape.delta_rule ? columns_of(in[4], head, 1) : Rows{},
        .output = columns_of(output, value_start, width),
        .rows = rows,
        .next_state = part.next,
    });
  };
  const int keys = shape.key_heads * shape.key_size;
  std::vector<int> widths = {keys, keys, shape.heads * shape.value_size,
                             shape.heads * shape.decays};
  if (shape.delta_rule) widths.push_back(shape.heads);
  return {shape.heads * parts_a_head, shape.key_size * columns, widths, advance};
}

Recurrence elementwise_scan(const Tier& tier, int size) {
  const ElementwiseFunction multiply = elementwise_function(tier, "Multiply");
  const ElementwiseFunction add = elementwise_function(tier, "Add");
  const int part_size = std::min(size, kChannelsAPart);
  auto advance = [=](StatePart part, Inputs in, Rows output, int rows) {
    float* const state = part.data;
    const int start = part.index * part_size;
    const int width = std::min(part_size, size - start);
    for (int row = 0; row < rows; ++row) {
      const Operand factors[] = {{state, false}, {in[0][row] + start, false}};
      multiply(factors, state, width);
      const Operand addends[] = {{state, false}, {in[1][row] + start, false}};
      add(addends, state, width);
      if (output.data) std::copy_n(state, width, output[row] + start);
    }
  };
  return {divide_up(size, part_size), part_size, {size, size}, advance};
}

RowOp recurrent_op(Recurrence recurrence, int slot) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    std::vector<Work> works;
    for (const SequenceRows& sequence : sequences_in(batch)) {
      auto own = [&](Rows rows) { return Rows{rows[sequence.first], rows.stride, rows.width}; };
      const RecurrentCache& cache = sequence.span->recurrent[slot];
      std::vector<Rows> inputs(in.size());
      std::ranges::transform(in, inputs.begin(), own);
      works.push_back({cache, journal_inputs(recurrence, cache.journal), std::move(inputs),
                       own(out), sequence.count});
    }
    // Each thread's run of tasks has some parts of every sequence, so a long span is shared too.
    const int count = works.size();
    const int tasks = recurrence.parts * count;
    auto data_of = [&](int task) {
      return works[task % count].cache.state + size_t(task / count) * recurrence.part_size;
    };
    parallel_for(tasks, batch.rows * recurrence.state_size() / 8, [&](int task) {
      const float* next = task + 1 < tasks ? data_of(task + 1) : nullptr;
      advance_part(recurrence, works[task % count], {task / count, data_of(task), next});
    });
    for (const Work& work : works) {
      if (work.cache.undoable) append_to_journal(work);
    }
  };
}

}  // namespace warmlm
