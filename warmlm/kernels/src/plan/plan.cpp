#include "plan.h"

#include <sys/mman.h>

#include <utility>

#include "ops.h"

namespace warmlm {
namespace {

// Scoring a prompt may need a vocabulary's width for every row. That much is not kept.
constexpr size_t kLateFloatsKept = 8 << 20;
// Nor is the memory for an encoder's long input, which has more rows than any prefill chunk.
constexpr size_t kMostRowsKept = 2048;

void write_inputs(const Token& token, float* row) {
  const Span& span = *token.span;
  const int index = token.index;
  const int position = token.position;
  row[kTokenId] = span.tokens[index];
  row[kPosition] = position;
  row[kAdapter] = span.adapter;
  for (int section = 0; section < 3; ++section) {
    row[kSections + section] =
        span.sections.empty() ? position : span.sections[3 * index + section];
  }
}

std::vector<std::vector<Product>> next_products_of(const std::vector<Step>& steps) {
  std::vector<std::vector<Product>> next(steps.size());
  std::vector<Product> later;
  for (size_t index = steps.size(); index-- > 0;) {
    std::vector<Product> own = dense_products_of(steps[index].op);
    if (!own.empty()) next[index] = std::exchange(later, std::move(own));
  }
  return next;
}

}  // namespace

float* Arena::get(size_t floats) {
  constexpr size_t kHugePage = 2 << 20;
  if (floats * sizeof(float) > bytes_) {
    *this = {};  // so that the old and the new are never held at once
    const size_t bytes = divide_up(floats * sizeof(float), kHugePage) * kHugePage;
    const size_t mapped = bytes + kHugePage;  // with room to align
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    madvise(start, mapped, MADV_HUGEPAGE);
    auto* aligned = (float*)((uint8_t*)start + -uintptr_t(start) % kHugePage);
    memory_.reset(aligned, [start, mapped](float*) { munmap(start, mapped); });
    bytes_ = bytes;
  }
  return memory_.get();
}

Plan::Plan(Schedule schedule)
    : schedule_(std::move(schedule)),
      logits_buffer_(schedule_.steps.back().output),
      next_products_(next_products_of(schedule_.steps)) {
  for (int index = 0; index < std::ssize(schedule_.buffers); ++index) {
    const Buffer& buffer = schedule_.buffers[index];
    if (index == logits_buffer_ || !buffer.constant.empty()) continue;
    size_t& width = buffer.late ? late_width_ : early_width_;
    width = std::max(width, buffer.place + buffer.stride);
  }
}

std::vector<Rows> Plan::lay_out(size_t rows, size_t wanted, float* logits) {
  float* const early = early_arena_.get(rows * early_width_);
  float* const late = late_arena_.get(wanted * late_width_);
  std::vector<Rows> buffers;
  buffers.reserve(schedule_.buffers.size());
  for (Buffer& buffer : schedule_.buffers) {
    if (!buffer.constant.empty()) {
      buffers.push_back({buffer.constant.data(), 0, buffer.width});
      continue;
    }
    float* data = buffer.late ? late + buffer.place * wanted : early + buffer.place * rows;
    buffers.push_back({data, size_t(buffer.stride), buffer.width});
  }
  buffers[logits_buffer_] = {logits, size_t(logits_width()), logits_width()};
  return buffers;
}

void Plan::run_steps(size_t first, size_t end, const std::vector<Rows>& buffers,
                     const std::vector<Token>& tokens) const {
  std::vector<Rows> inputs;
  for (size_t index = first; index < end && !tokens.empty(); ++index) {
    const Step& step = schedule_.steps[index];
    inputs.clear();
    for (const Columns& columns : step.inputs) {
      const Rows& whole = buffers[columns.buffer];
      inputs.push_back({whole.data + columns.offset, whole.stride, columns.width});
    }
    step.op(inputs, buffers[step.output], {int(tokens.size()), tokens.data()});
    if (!next_products_[index].empty()) expect_matmul(next_products_[index], tokens.size());
  }
}

void Plan::run(const std::vector<Span>& spans, float* logits, int part, int parts) {
  std::vector<Token> tokens;
  std::vector<int> wanted;
  for (const Span& span : spans) {
    const int count = span.tokens.size();
    for (int index = 0; index < count; ++index) {
      if (index >= count - span.wanted) wanted.push_back(tokens.size());
      const int depth = span.depths.empty() ? index : span.depths[index];
      tokens.push_back({&span, index, span.position + depth});
    }
  }
  const std::vector<Rows> buffers = lay_out(tokens.size(), wanted.size(), logits);
  const size_t rows = tokens.size();
  for (size_t row = 0; row < rows && !part; ++row) write_inputs(tokens[row], buffers[0][row]);
  const size_t early = schedule_.cache_steps;
  run_steps(early * part / parts, early * (part + 1) / parts, buffers, tokens);
  if (part + 1 < parts) return;

  for (size_t row = 0; row < wanted.size(); ++row) {
    if (wanted[row] == int(row)) continue;
    tokens[row] = tokens[wanted[row]];
    for (int index : schedule_.carried) {
      const Rows& buffer = buffers[index];
      std::copy_n(buffer[wanted[row]], buffer.width, buffer[row]);
    }
  }
  tokens.resize(wanted.size());
  const size_t end = logits ? schedule_.steps.size() : schedule_.group_steps;
  run_steps(schedule_.cache_steps, end, buffers, tokens);
  if (wanted.size() * late_width_ > kLateFloatsKept) late_arena_ = {};
  if (rows > kMostRowsKept) early_arena_ = {};
}

}  // namespace warmlm
