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

  void run() const {
    const std::vector<Run>& runs = input_.runs();
    const size_t panel_work = products_[0].weights->geometry.panel_bytes * slots_.size();
    const int each_task = std::max<size_t>(1, kLeastTaskBytes * runs.size() / panel_work);
    auto tasks_of = [=](const Product& product) {
      return int(divide_up(product.weights->panels, each_task));
    };
    int tasks = 0;
    size_t bytes = 0;
    for (const Product& product : products_) {
      tasks += tasks_of(product);
      bytes += product.weights->panels * product.weights->geometry.panel_bytes;
    }
    parallel_for(runs.size() * tasks, bytes / 8 * slots_.size(), [&](int index) {
      const Product* product = products_.data();
      int task = index % tasks;
      for (; task >= tasks_of(*product); ++product) task -= tasks_of(*product);
      const int first = task * each_task;
      const int end = std::min(first + each_task, product->weights->panels);
      multiply(runs[index / tasks], *product, first, end);
    });
  }

 private:
  void multiply(const Run& run, const Product& product, int first_panel, int end_panel) const {
    thread_local Workspace own;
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
    for (int panel = first_panel; panel < end_panel; ++panel) {
      job.panel = weights.panel(run.matrix, panel);
      job.first_output = panel * weights.panel_rows;
      job.along = weights.principal.outputs + size_t(job.first_output) * directions;
      job.width = std::min(weights.panel_rows, weights.rows - job.first_output);
      kernel.multiply(job);
    }
  }

  static inline std::atomic<uint64_t> calls_ = 0;
  const uint64_t call_ = ++calls_;  // tells a thread that what it kept is another call's
  const std::span<const Product> products_;
  const std::span<const Slot> slots_;
  const PreparedInput& input_;
};

// Runs the products, together where they can share the prepared input. `matrix_of(slot)` says which
// matrix gives each of a row's `places` vectors.
template <class MatrixOf>
void multiply(std::span<const Product> products, Rows input, int rows, int places,
              MatrixOf matrix_of) {
  if (products.empty() || rows == 0) return;
  // A counting sort groups the slots by matrix.
  std::vector<int> next(products[0].weights->count);
  for (int row = 0; row < rows; ++row) {
    for (int place = 0; place < places; ++place) ++next[matrix_of(Slot{row, place})];
  }
  std::vector<Run> groups;
  for (int matrix = 0, first = 0; matrix < int(next.size()); ++matrix) {
    const int count = next[matrix];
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
    const size_t digest = products[0].weights->principal.digest;
    size_t alike = 1;
    while (alike < products.size() && products[alike].weights->principal.digest == digest) ++alike;
    const PreparedInput prepared(products.first(alike), slots, groups, input, rows);
    Multiplication(products.first(alike), slots, prepared).run();
    products = products.subspan(alike);
  }
}

}  // namespace

void matmul(std::span<const Product> products, Rows input, int rows) {
  multiply(products, input, rows, 1, [](Slot) { return 0; });
}

void routed_matmul(std::span<const Product> products, Rows experts, Rows input, int rows) {
  multiply(products, input, rows, experts.width, [&](Slot slot) {
    const int expert = ((const int32_t*)experts[slot.row])[slot.place];
    return std::clamp(expert, 0, products[0].weights->count - 1);
  });
}

void per_head_matmul(const Product& product, Rows input, int rows) {
  multiply({&product, 1}, input, rows, product.weights->count,
           [](Slot slot) { return slot.place; });
}

}  // namespace warmlm
