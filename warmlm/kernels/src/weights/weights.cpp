#include "weights.h"

#include "../pool.h"
#include "jobs.h"
#include "memory.h"
#include "pack.h"

namespace warmlm {
namespace {

// The bf16 dot product rounds activations to bf16. Layers with few outputs, such as routers and
// gates, take little time and are sensitive to that, so they keep their activations in f32.
constexpr int kFewestRowsForBf16Dot = 512;

const Kernel& kernel_for(const Tier& tier, const Format& format, const Source& source) {
  if (tier.bf16_dot && format.layout.codes == Codes::bf16 && source.rows >= kFewestRowsForBf16Dot) {
    return *tier.bf16_dot;
  }
  const Kernel* in_int16 = tier.matmul->in_int16[&format - kFormats];
  if (source.may_round && in_int16) return *in_int16;
  return tier.matmul->by_format[&format - kFormats];
}

}  // namespace

const Format* find_format(std::string_view mode, int bits, int group) {
  for (const Format& format : kFormats) {
    const bool same_size = format.layout.bits == bits && format.block_columns == group;
    if (format.mode == mode && (same_size || mode != "affine")) return &format;
  }
  return nullptr;
}

Weights::Weights(const Tier& tier, const Format& format, const Source& source,
                 std::vector<float> gains, std::shared_ptr<uint8_t> memory)
    : tier(tier),
      format(format),
      kernel(kernel_for(tier, format, source)),
      count(source.count),
      rows(source.rows),
      columns(source.columns),
      panel_rows(tier.matmul->panel_rows),
      panels(divide_up(rows, panel_rows)),
      geometry(geometry_of(format, source.affine_type, columns, panel_rows)),
      gains_(std::move(gains)),
      data_(memory ? std::move(memory) : allocate(bytes())) {
  if (source.weights) pack(format, source, panel_rows, data_.get());
}

void Weights::read_row(int matrix, int row, float* out) const {
  kernel.read_row(geometry, panel(matrix, row / panel_rows), row % panel_rows, out);
  if (gains_.empty()) return;
  for (int column = 0; column < columns; ++column) out[column] *= gains_[matrix];
}

const Weights& Weights::transposed() const {
  std::call_once(transposing_, [this] {
    std::vector<float> values(size_t(count) * columns * rows);
    parallel_for(count, values.size(), [&](int matrix) {
      std::vector<float> one_row(columns);
      float* out = values.data() + size_t(matrix) * columns * rows;
      for (int row = 0; row < rows; ++row) {
        read_row(matrix, row, one_row.data());
        for (size_t column = 0; column < one_row.size(); ++column) {
          out[column * rows + row] = one_row[column];
        }
      }
    });
    const Source source = {
        (const uint8_t*)values.data(), nullptr, nullptr, Float::f32, count, columns, rows};
    transposed_ = std::make_unique<Weights>(tier, *find_format("f32"), source);
  });
  return *transposed_;
}

}  // namespace warmlm
