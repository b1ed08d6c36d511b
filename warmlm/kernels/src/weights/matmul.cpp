// Dense, routed and per-head products are one operation: a list of input vectors, each with the
// matrix that multiplies it. The vectors are prepared once. Then the threads share out the panels.
#include "matmul.h"

#include <algorithm>
#include <atomic>

#include "../pool.h"
#include "inputs.h"
#include "jobs.h"

namespace warmlm {
namespace {

// A task takes several panels if it would otherwise multiply fewer bytes of weights than this.
constexpr size_t kLeastTaskBytes = 32 << 10;

// Some consecutive panels of one product.
struct Task {
  const Product* product;
  int first_panel;
  int end_panel;
};

// Cuts the panels of some products into tasks. Every run of the input has these tasks.
class Tasks {
 public:
  Tasks(std::span<const Product> products, size_t slots, size_t runs) : products_(products) {
    const size_t panel_work = products[0].weights->geometry.panel_bytes * slots;
    each_task_ = std::max<size_t>(1, kLeastTaskBytes * runs / panel_work);
    for (const Product& product : products) count_ += count_of(product);
  }

  int count() const { return count_; }

  Task operator[](int index) const {
    const Product* product = products_.data();
    for (; index >= count_of(*product); ++product) index -= count_of(*product);
    const int first = index * each_task_;
    return {product, first, std::min(first + each_task_, product->weights->panels)};
  }

 private:
  int count_of(const Product& product) const {
    return divide_up(product.weights->panels, each_task_);
  }

  const std::span<const Product> products_;
  int each_task_;  // panels
  int count_ = 0;
};

// What a thread keeps from one panel to the next.
struct Workspace {
  uint64_t call = 0;
  const Run* run = nullptr;
  const Kernel* kernel = nullptr;
  const Product* product = nullptr;
  int tiles = 0;
  const uint8_t* input = nullptr;
  std::vector<float*> outputs;
  Scratch gathered;
  Scratch unpacked;
};

// Multiplies one input by layers that have the same principal directions.
class Multiplication {
 public:
  Multiplication(std::span<const Product> products, std::span<const Slot> slots,
                 const PreparedInput& input)
      : products_(products), slots_(slots), input_(input) {}

  // Multiplies some of the input's runs.
  void run(std::span<const Run> runs) const {
    size_t slots = 0;
    for (const Run& run : runs) slots += run.count;
    const Tasks tasks(products_, slots, runs.size());
    size_t bytes = 0;
    for (const Product& product : products_) {
      bytes += product.weights->panels * product.weights->geometry.panel_bytes;
    }
    parallel_for(runs.size() * tasks.count(), bytes / 8 * slots, [&](int index) {
      multiply(runs[index / tasks.count()], tasks[index % tasks.count()]);
    });
  }

 private:
  void multiply(const Run& run, const Task& task) const {
    thread_local Workspace own;
    const Product& product = *task.product;
    const Weights& weights = *product.weights;
    const Kernel& kernel = weights.kernel;
    const int directions = weights.principal.count;
    if (own.call != call_ || own.run != &run || own.kernel != &kernel) {
      own.tiles = tile_count(kernel, run.count);
      own.input = input_.tiles_of(run, kernel, own.gathered);
      own.call = call_;
      own.run = &run;
      own.kernel = &kernel;
      own.product = nullptr;
    }
    if (own.product != &product) {
      own.outputs.clear();
      for (const Slot& slot : slots_.subspan(run.first, run.count)) {
        own.outputs.push_back(product.output[slot.row] + size_t(slot.place) * weights.rows);
      }
      own.product = &product;
    }
    const size_t padded_columns = weights.geometry.steps * weights.format.layout.step_columns();
    const size_t scratch_bytes = padded_columns * weights.panel_rows * kScratchBytesAWeight;
    PanelJob job = {
        .geometry = &weights.geometry,
        .input = own.input,
        .rows = run.count,
        .tiles = own.tiles,
        .outputs = own.outputs.data(),
        .gain = weights.gain(run.matrix),
        .bias = product.bias ? product.bias + size_t(run.matrix) * weights.rows : nullptr,
        .directions = directions,
        .amounts = input_.amounts_of(slots_[run.first]),
        .scratch = own.unpacked.get<uint8_t>(scratch_bytes)};
    for (int panel = task.first_panel; panel < task.end_panel; ++panel) {
      job.panel = weights.panel(run.matrix, panel);
      job.first_output = panel * weights.panel_rows;
      job.along = weights.principal.outputs + size_t(job.first_output) * directions;
      job.width = std::min(weights.panel_rows, weights.rows - job.first_output);
      kernel.multiply(job);
    }
  }

  static inline std::atomic<uint64_t> calls_ = 0;
  const uint64_t call_ = ++calls_;  // lets a thread see that its workspace is stale
  const std::span<const Product> products_;
  const std::span<const Slot> slots_;
  const PreparedInput& input_;
};

// Multiplies the experts that are in memory first, and the others as they arrive.
void multiply_as_delivered(std::span<const Product> products, std::span<const Slot> slots,
                           const PreparedInput& input, const std::vector<int>& uses) {
  std::vector<int> parts;
  for (const Product& product : products) parts.push_back(product.weights->streaming.part);
  const auto use = [&](const std::vector<int>& experts) {
    std::vector<Run> runs;
    for (const Run& run : input.runs()) {
      if (std::ranges::count(experts, run.matrix)) runs.push_back(run);
    }
    Multiplication(products, slots, input).run(runs);
  };
  if (products[0].weights->streaming.supply->deliver(uses, parts, use)) return;
  // The pass will be discarded, but its later steps still read these outputs.
  for (const Product& product : products) {
    const size_t width = product.weights->rows;
    for (const Slot& slot : slots)
      std::fill_n(product.output[slot.row] + slot.place * width, width, 0);
  }
}

// Returns how many of the slots each matrix multiplies.
template <class MatrixOf>
std::vector<int> count_uses(int matrices, int rows, int places, MatrixOf matrix_of) {
  std::vector<int> uses(matrices);
  for (int row = 0; row < rows; ++row) {
    for (int place = 0; place < places; ++place) ++uses[matrix_of(Slot{row, place})];
  }
  return uses;
}

// Returns the function that gives the expert of a slot.
auto chosen_in(Rows experts, const Weights& weights) {
  return [experts, last = weights.count - 1](Slot slot) {
    return std::clamp(((const int32_t*)experts[slot.row])[slot.place], 0, last);
  };
}

// Runs the products, together where they can share the prepared input. `matrix_of(slot)` says which
// matrix gives each of a row's `places` vectors.
template <class MatrixOf>
void multiply(std::span<const Product> products, Rows input, int rows, int places,
              MatrixOf matrix_of) {
  if (products.empty() || rows == 0) return;
  // A counting sort groups the slots by matrix.
  const std::vector<int> uses = count_uses(products[0].weights->count, rows, places, matrix_of);
  std::vector<int> next(uses.size());
  std::vector<Run> groups;
  for (int matrix = 0, first = 0; matrix < int(next.size()); ++matrix) {
    const int count = uses[matrix];
    if (count) groups.push_back({matrix, first, count});
    next[matrix] = first;
    first += count;
  }
  std::vector<Slot> slots(size_t(rows) * places);
  for (int row = 0; row < rows; ++row) {
    for (int place = 0; place < places; ++place) {
      slots[next[matrix_of(Slot{row, place})]++] = {row, place};
    }
  }

  while (!products.empty()) {
    const Weights& first = *products[0].weights;
    const auto differs = [&](const Product& product) {
      return product.weights->principal.digest != first.principal.digest ||
             product.weights->streaming.supply != first.streaming.supply;
    };
    const size_t alike = std::ranges::find_if(products, differs) - products.begin();
    const PreparedInput prepared(products.first(alike), slots, groups, input, rows);
    if (first.streaming.supply) {
      multiply_as_delivered(products.first(alike), slots, prepared, uses);
    } else {
      Multiplication(products.first(alike), slots, prepared).run(prepared.runs());
    }
    products = products.subspan(alike);
  }
}

}  // namespace

void matmul(std::span<const Product> products, Rows input, int rows) {
  multiply(products, input, rows, 1, [](Slot) { return 0; });
}

void expect_matmul(std::span<const Product> products, int rows) {
  const Tasks tasks(products, rows, 1);
  const auto start_of = [](const void* context, int index) -> const void* {
    const Task task = (*(const Tasks*)context)[index];
    return task.product->weights->panel(0, task.first_panel);
  };
  expect_tasks(tasks.count(), start_of, &tasks);
}

void routed_matmul(std::span<const Product> products, Rows experts, Rows input, int rows) {
  multiply(products, input, rows, experts.width, chosen_in(experts, *products[0].weights));
}

void request_experts(const Weights& weights, Rows experts, int rows,
                     const std::vector<int>& guesses) {
  const auto expert_of = chosen_in(experts, weights);
  weights.streaming.supply->request(count_uses(weights.count, rows, experts.width, expert_of),
                                    guesses);
}

void per_head_matmul(const Product& product, Rows input, int rows) {
  multiply({&product, 1}, input, rows, product.weights->count,
           [](Slot slot) { return slot.place; });
}

}  // namespace warmlm
