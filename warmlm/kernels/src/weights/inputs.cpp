#include "inputs.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "../pool.h"
#include "jobs.h"

namespace warmlm {
namespace {

constexpr size_t kRunBytes = 512 << 10;
constexpr size_t kShortestRun = 48;
constexpr int kTaskVectors = 4;  // that a thread prepares at a time

// Some consecutive items.
struct Part {
  int first;
  int count;
};

// Returns one of `parts` near-equal parts of `total` items.
Part nth_part(int64_t index, int parts, int total) {
  const int first = index * total / parts;
  const int end = (index + 1) * total / parts;
  return {first, end - first};
}

// Returns the index of the part that has `item`.
int part_with(int64_t item, int parts, int total) { return ((item + 1) * parts - 1) / total; }

}  // namespace

int tile_count(const Kernel& kernel, int rows) { return divide_up(rows, kernel.tile_rows(rows)); }

PreparedInput::PreparedInput(std::span<const Product> products, std::span<const Slot> slots,
                             std::span<const Run> groups, Rows input, int rows)
    : slots_(slots),
      kernels_(*products[0].weights->tier.matmul),
      principal_(products[0].weights->principal),
      columns_(products[0].weights->columns),
      row_vectors_(input.width / columns_),
      in_order_(groups.size() == 1 && slots.size() == size_t(rows)) {
  if (principal_.count && !in_order_) throw std::invalid_argument("experts can't have directions");
  const int vectors = rows * row_vectors_;
  size_t bytes = 0;
  size_t widest = 0;
  for (const Product& product : products) {
    const Kernel& kernel = product.weights->kernel;
    if (form_for(kernel)) continue;
    const int group = product.weights->format.layout.group;
    const int blocks = kernel.header_blocks + divide_up(columns_, group);
    const size_t vector_bytes = size_t(blocks) * kernel.block_bytes;
    forms_.push_back({&kernel, blocks, vector_bytes, bytes});
    bytes += vectors * vector_bytes;
    widest = std::max(widest, vector_bytes);
  }
  cut_into_runs(groups, widest);

  thread_local Scratch prepared, amounts;
  prepared_ = prepared.get<uint8_t>(bytes);
  amounts_ = amounts.get<float>(size_t(vectors) * principal_.count);
  const size_t work = size_t(vectors) * columns_ / 4 * (forms_.size() + principal_.count);
  parallel_for(divide_up(vectors, kTaskVectors), work, [&](int task) {
    const int first = task * kTaskVectors;
    prepare(input, first, std::min(first + kTaskVectors, vectors));
  });
}

const PreparedInput::Form* PreparedInput::form_for(const Kernel& kernel) const {
  const auto found = std::ranges::find(forms_, &kernel, &Form::kernel);
  return found == forms_.end() ? nullptr : &*found;
}

void PreparedInput::cut_into_runs(std::span<const Run> groups, size_t vector_bytes) {
  for (const Run& group : groups) {
    const int parts = divide_up(group.count, std::max(kShortestRun, kRunBytes / vector_bytes));
    for (int index = 0; index < parts; ++index) {
      const Part part = nth_part(index, parts, group.count);
      runs_.push_back({group.matrix, group.first + part.first, part.count});
    }
  }
}

void PreparedInput::prepare(Rows input, int first, int end) {
  thread_local Scratch rest, blocks;
  for (size_t index = first; index < size_t(end); ++index) {
    const float* vector = input[index / row_vectors_] + index % row_vectors_ * columns_;
    if (principal_.count) {
      vector = kernels_.split_along(principal_.directions, principal_.count, vector, columns_,
                                    amounts_ + index * principal_.count, rest.get<float>(columns_));
    }
    for (const Form& form : forms_) {
      uint8_t* all = prepared_ + form.offset;
      if (!in_order_ || slots_.size() == 1) {
        form.kernel->prepare(vector, columns_, all + index * form.vector_bytes);
        continue;
      }
      uint8_t* own = blocks.get<uint8_t>(form.vector_bytes);
      form.kernel->prepare(vector, columns_, own);
      const Run& run = runs_[part_with(index, runs_.size(), slots_.size())];
      interleave(form, own, index - run.first, run.count, all + run.first * form.vector_bytes);
    }
  }
}

// Copies one of a run's vectors into its tile, where the vectors' blocks take turns, so that a
// kernel reads them in order.
void PreparedInput::interleave(const Form& form, const uint8_t* vector, int row, int rows,
                               uint8_t* tiles) {
  constexpr int kPiece = 16;  // divides every block, and needs no call to copy
  const int count = tile_count(*form.kernel, rows);
  const Part tile = nth_part(part_with(row, count, rows), count, rows);
  const size_t block_bytes = form.kernel->block_bytes;
  uint8_t* to = tiles + tile.first * form.vector_bytes + (row - tile.first) * block_bytes;
  for (int left = form.blocks; left > 0; --left) {
    for (size_t at = 0; at < block_bytes; at += kPiece) std::memcpy(to + at, vector + at, kPiece);
    vector += block_bytes;
    to += tile.count * block_bytes;
  }
}

const uint8_t* PreparedInput::tiles_of(const Run& run, const Kernel& kernel,
                                       Scratch& scratch) const {
  const Form& form = *form_for(kernel);
  const auto vector_of = [&](int row) {
    return prepared_ + form.offset + index_of(slots_[run.first + row]) * form.vector_bytes;
  };
  if (in_order_ || run.count == 1) return vector_of(0);
  uint8_t* tiles = scratch.get<uint8_t>(run.count * form.vector_bytes);
  for (int row = 0; row < run.count; ++row) interleave(form, vector_of(row), row, run.count, tiles);
  return tiles;
}

}  // namespace warmlm
