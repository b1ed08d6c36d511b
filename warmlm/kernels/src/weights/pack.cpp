#include "pack.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "../pool.h"

namespace warmlm {
namespace {

// Writes one row's values into its lane of a panel, in order.
class LaneWriter {
 public:
  LaneWriter(uint8_t* panel, int lane, int lanes) : next_(panel), lane_(lane), lanes_(lanes) {}

  template <int Bytes>
  void write(const void* value) {
    std::memcpy(next_ + lane_ * Bytes, value, Bytes);
    next_ += lanes_ * Bytes;
  }

  void write(const void* value, int bytes) {
    if (bytes == 1) write<1>(value);
    if (bytes == 2) write<2>(value);
    if (bytes == 4) write<4>(value);
  }

 private:
  uint8_t* next_;
  size_t lane_, lanes_;
};

// Writes `Bits` bits of each of a step's codes, from bit `First` up.
template <int Columns, int Bits, int First>
void write_plane(LaneWriter& writer, const uint8_t* codes) {
  constexpr uint32_t kMask = ((1u << Bits) - 1) * 0x01010101;
  for (int index = 0; index < Columns * Bits / 32; ++index) {
    uint32_t word = 0;
    for (int shift = 0; shift < 8; shift += Bits, codes += 4) {
      uint32_t quad;
      std::memcpy(&quad, codes, sizeof quad);
      word |= (quad >> First & kMask) << shift;
    }
    if constexpr (Bits == 8) word ^= kByteCodeFlip;
    writer.write<4>(&word);
  }
}

template <Layout L>
void write_step(LaneWriter& writer, const Unpacked& values, int step) {
  if constexpr (L.is_float()) {
    constexpr int kCell = L.codes == Codes::bf16 ? 4 : L.bits / 8;
    for (int at = 0; at < L.code_bytes(); at += kCell) writer.write<kCell>(values.codes + at);
  } else {
    for (int i = 0; L.factor_bytes() && i < L.step_groups(); ++i) {
      const int group = step * L.step_groups() + i;
      writer.write<1>(&values.factors[group]);
      if (L.scales == Scales::nested_minimums) writer.write<1>(&values.minimums[group]);
    }
    constexpr int kHighBits = L.bits - L.low_bits();
    const uint8_t* codes = values.codes + step * L.step_columns();
    if constexpr (kHighBits == 0) {
      write_plane<L.step_columns(), L.bits, 0>(writer, codes);
    } else {
      constexpr int kRunColumns = 32 / kHighBits;
      for (int first = 0; first < L.step_columns(); first += kRunColumns) {
        write_plane<kRunColumns, kHighBits, L.low_bits()>(writer, codes + first);
        write_plane<kRunColumns, L.low_bits(), 0>(writer, codes + first);
      }
    }
  }
}

template <Layout L>
void pack_row(const Format& format, const Source& source, size_t row, LaneWriter writer) {
  const int scale_bytes = L.scale_bytes(source.affine_type);
  const int blocks = divide_up(source.columns, format.block_columns);
  const int record_steps = format.block_columns / L.step_columns();
  const size_t row_bytes = size_t(source.columns) * format.block_bytes / format.block_columns;
  Unpacked values;
  for (int index = 0; index < blocks; ++index) {
    const size_t scale_offset = (row * blocks + index) * scale_bytes;
    const Block block = {
        .weights = source.weights + row * row_bytes + size_t(index) * format.block_bytes,
        .scale = source.scales ? source.scales + scale_offset : nullptr,
        .bias = source.biases ? source.biases + scale_offset : nullptr,
        .columns = std::min(format.block_columns, source.columns - index * format.block_columns)};
    if (block.columns < format.block_columns) values = {};
    values.scale = block.scale;
    values.bias = block.bias;
    format.unpack(block, values);
    writer.write(values.scale, scale_bytes);
    if (L.has_bias()) writer.write(values.bias, scale_bytes);
    for (int step = 0; step < record_steps; ++step) write_step<L>(writer, values, step);
  }
}

constexpr auto kRowPackers = []<size_t... Index>(std::index_sequence<Index...>) {
  return std::array{pack_row<kFormats[Index].layout>...};
}
(std::make_index_sequence<kFormatCount>());

}  // namespace

Geometry geometry_of(const Format& format, Float affine_type, int columns, int panel_rows) {
  const Layout& layout = format.layout;
  const int records = divide_up(columns, format.block_columns);
  const int record_steps = format.block_columns / layout.step_columns();
  const size_t header_bytes =
      panel_rows * layout.scale_bytes(affine_type) * (layout.has_bias() ? 2 : 1);
  const size_t record_bytes = header_bytes + record_steps * panel_rows * layout.step_bytes();
  return {.affine_type = affine_type,
          .columns = columns,
          .steps = records * record_steps,
          .record_steps = record_steps,
          .header_bytes = header_bytes,
          .panel_bytes = records * record_bytes};
}

void pack(const Format& format, const Source& source, int panel_rows, uint8_t* panels) {
  const size_t panel_bytes =
      geometry_of(format, source.affine_type, source.columns, panel_rows).panel_bytes;
  const int matrix_panels = divide_up(source.rows, panel_rows);
  const int count = source.count * matrix_panels;
  parallel_for(count, count * panel_bytes, [&](int index) {
    const size_t matrix = index / matrix_panels;
    const int first = index % matrix_panels * panel_rows;
    for (int lane = 0; lane < std::min(panel_rows, source.rows - first); ++lane) {
      const LaneWriter writer(panels + index * panel_bytes, lane, panel_rows);
      kRowPackers[&format - kFormats](format, source, matrix * source.rows + first + lane, writer);
    }
  });
}

}  // namespace warmlm
