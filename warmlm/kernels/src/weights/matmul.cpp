// Dense, routed and per-head products are one operation: a list of input vectors, each with the
// matrix that multiplies it. The vectors are prepared once. Then the threads share out the panels.
#include "matmul.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "../pool.h"
#include "../scratch.h"
#include "jobs.h"

namespace warmlm {
namespace {

// Input vectors are taken in runs that stay in the L2 cache while every panel passes over them.
constexpr size_t kRunBytes = 512 << 10;
constexpr size_t kShortestRun = 48;
// A task takes several panels if it would otherwise multiply fewer bytes of weights than this.
constexpr size_t kLeastTaskBytes = 32 << 10;

// One vector of a row of the output.
struct Slot {
  int row;
  int place;  // among the row's vectors
};

// Consecutive slots that one matrix multiplies.
struct Run {
  int matrix;
  int first;
  int count;
};

// What a thread keeps from one panel to the next.
struct Workspace {
  uint64_t call = 0;
  const Run* run = nullptr;
  const Product* product = nullptr;
  int tiles = 0;
  const uint8_t* input = nullptr;
  std::vector<float*> outputs;
  std::vector<float> amounts;
  Scratch gathered;
  Scratch unpacked;
};

// Multiplies one input by layers that prepare it alike.
class Multiplication {
 public:
  Multiplication(std::span<const Product> products, std::span<const Slot> slots)
      : products_(products),
        slots_(slots),
        kernel_(products[0].weights->kernel),
        principal_(products[0].weights->principal),
        columns_(products[0].weights->columns),
        blocks_(kernel_.header_blocks +
                divide_up(columns_, products[0].weights->format.layout.group)),
        vector_bytes_(size_t(blocks_) * kernel_.block_bytes) {}

  // `groups` has one run for each matrix in use.
  void run(std::span<const Run> groups, Rows input, int rows) {
    prepare(input, rows);
    const std::vector<Run> runs = shortened(groups);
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
  void prepare(Rows input, int rows) {
    thread_local Scratch scratch;
    row_vectors_ = input.width / columns_;
    const int count = rows * row_vectors_;
    prepared_ = scratch.get<uint8_t>(count * vector_bytes_);
    amounts_.resize(size_t(count) * principal_.count);
    parallel_for(count, size_t(count) * columns_ / 4, [&](int index) {
      const float* vector = input[index / row_vectors_] + size_t(index % row_vectors_) * columns_;
      if (principal_.count) vector = without_principal(vector, index);
      kernel_.prepare(vector, columns_, prepared_ + index * vector_bytes_);
    });
  }

  // Notes how much of each direction the vector has, and returns the rest.
  const float* without_principal(const float* vector, size_t index) {
    thread_local Scratch scratch;
    float* rests = scratch.get<float>(size_t(principal_.count) * columns_);
    const MatmulKernels& kernels = *products_[0].weights->tier.matmul;
    for (size_t d = 0; d < size_t(principal_.count); ++d) {
      float* rest = rests + d * columns_;
      const float amount =
          kernels.split_along(&principal_.directions[d * columns_], vector, columns_, rest);
      amounts_[index * principal_.count + d] = amount;
      if (amount != 0) vector = rest;
    }
    return vector;
  }

  std::vector<Run> shortened(std::span<const Run> groups) const {
    std::vector<Run> runs;
    for (const Run& group : groups) {
      const int64_t parts =
          divide_up(group.count, std::max(kShortestRun, kRunBytes / vector_bytes_));
      for (int64_t part = 0; part < parts; ++part) {
        const int first = part * group.count / parts;
        const int end = (part + 1) * group.count / parts;
        runs.push_back({group.matrix, group.first + first, end - first});
      }
    }
    return runs;
  }

  size_t index_of(const Slot& slot) const {
    return size_t(slot.row) * row_vectors_ + (row_vectors_ == 1 ? 0 : slot.place);
  }

  const uint8_t* vector_of(const Slot& slot) const {
    return prepared_ + index_of(slot) * vector_bytes_;
  }

  // Interleaves the blocks of each tile's vectors, so that a kernel reads them in order.
  const uint8_t* gather(const Run& run, int tiles, Scratch& scratch) const {
    const Slot* slots = &slots_[run.first];
    if (run.count == 1) return vector_of(slots[0]);
    constexpr int kPiece = 16;  // divides every block, and needs no call to copy
    const size_t block_bytes = kernel_.block_bytes;
    uint8_t* gathered = scratch.get<uint8_t>(run.count * vector_bytes_);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = int64_t(tile) * run.count / tiles;
      const int height = int64_t(tile + 1) * run.count / tiles - first;
      for (int row = 0; row < height; ++row) {
        const uint8_t* from = vector_of(slots[first + row]);
        uint8_t* to = gathered + first * vector_bytes_ + row * block_bytes;
        for (int left = blocks_; left > 0;
             --left, from += block_bytes, to += height * block_bytes) {
          for (size_t at = 0; at < block_bytes; at += kPiece)
            std::memcpy(to + at, from + at, kPiece);
        }
      }
    }
    return gathered;
  }

  void multiply(const Run& run, const Product& product, int first_panel, int end_panel) const {
    thread_local Workspace own;
    const Weights& weights = *product.weights;
    if (own.call != call_ || own.run != &run) {
      own.tiles = divide_up(run.count, kernel_.tile_rows(run.count));
      own.input = gather(run, own.tiles, own.gathered);
      own.call = call_;
      own.run = &run;
      own.product = nullptr;
    }
    if (own.product != &product) {
      own.outputs.clear();
      own.amounts.clear();
      for (const Slot& slot : slots_.subspan(run.first, run.count)) {
        own.outputs.push_back(product.output[slot.row] + size_t(slot.place) * weights.rows);
        for (int d = 0; d < principal_.count; ++d) {
          own.amounts.push_back(amounts_[index_of(slot) * principal_.count + d]);
        }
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
        .directions = principal_.count,
        .amounts = own.amounts.data(),
        .along = weights.principal.outputs.data(),
        .all_outputs = weights.rows,
        .scratch = own.unpacked.get<uint8_t>(scratch_bytes)};
    for (int panel = first_panel; panel < end_panel; ++panel) {
      job.panel = weights.panel(run.matrix, panel);
      job.first_output = panel * weights.panel_rows;
      job.width = std::min(weights.panel_rows, weights.rows - job.first_output);
      kernel_.multiply(job);
    }
  }

  static inline std::atomic<uint64_t> calls_ = 0;
  const uint64_t call_ = ++calls_;  // tells a thread that what it kept is another call's
  const std::span<const Product> products_;
  const std::span<const Slot> slots_;
  const Kernel& kernel_;
  const Principal& principal_;
  const int columns_;
  const int blocks_;
  const size_t vector_bytes_;
  int row_vectors_ = 0;  // in each row of the input
  uint8_t* prepared_ = nullptr;
  std::vector<float> amounts_;  // of the principal directions, as [vector][direction]
};

bool prepare_alike(const Weights& a, const Weights& b) {
  const std::vector<float>& ours = a.principal.directions;
  const std::vector<float>& theirs = b.principal.directions;
  if (&a.kernel != &b.kernel || ours.size() != theirs.size()) return false;
  return ours.empty() || std::memcmp(ours.data(), theirs.data(), ours.size() * sizeof(float)) == 0;
}

// Rounds each group as activations are rounded, so that int8 then holds the values exactly.
void round_to_int8(std::vector<float>& values, int group) {
  for (size_t first = 0; first < values.size(); first += group) {
    const std::span<float> part(&values[first], group);
    float largest = 1e-30f;
    for (float value : part) largest = std::max(largest, std::abs(value));
    const float scale = largest / 127;
    for (float& value : part) value = std::round(value / scale) * scale;
  }
}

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
    const Weights& first = *products[0].weights;
    size_t alike = 1;
    while (alike < products.size() && prepare_alike(first, *products[alike].weights)) ++alike;
    Multiplication(products.first(alike), slots).run(groups, input, rows);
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

void set_principal(Weights& weights, std::vector<float> directions) {
  const Layout& layout = weights.format.layout;
  if (layout.is_float() || weights.count != 1 || directions.size() % weights.columns) {
    throw std::invalid_argument("the directions do not fit these weights");
  }
  round_to_int8(directions, layout.group);
  const int count = directions.size() / weights.columns;
  std::vector<float> outputs(size_t(count) * weights.rows);
  const Product product = {&weights, {outputs.data(), size_t(weights.rows), weights.rows}};
  matmul({&product, 1}, {directions.data(), size_t(weights.columns), weights.columns}, count);
  weights.principal = {count, std::move(directions), std::move(outputs)};
}

}  // namespace warmlm
