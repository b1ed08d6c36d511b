#include "principal.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string_view>

#include "jobs.h"
#include "matmul.h"
#include "memory.h"

namespace warmlm {
namespace {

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

// Writes `Principal::outputs`. They leave out the matrix's gain, which a kernel applies last.
void write_outputs(const Weights& weights, std::vector<float>& directions, uint16_t* halves) {
  const int count = directions.size() / weights.columns;
  const size_t padded_rows = size_t(weights.panels) * weights.panel_rows;
  std::vector<float> outputs(count * padded_rows);
  const Product product = {&weights, {outputs.data(), padded_rows, weights.rows}};
  matmul({&product, 1}, {directions.data(), size_t(weights.columns), weights.columns}, count);
  for (float& output : outputs) output /= weights.gain(0);
  for (size_t first = 0; first < padded_rows; first += weights.panel_rows) {
    for (int d = 0; d < count; ++d, halves += weights.panel_rows) {
      weights.tier.to_half(&outputs[d * padded_rows + first], halves, weights.panel_rows);
    }
  }
}

}  // namespace

void set_principal(Weights& weights, std::vector<float> directions) {
  const Layout& layout = weights.format.layout;
  if (layout.is_float() || weights.count != 1 || directions.size() % weights.columns) {
    throw std::invalid_argument("the directions do not fit these weights");
  }
  round_to_int8(directions, layout.group);
  const int count = directions.size() / weights.columns;
  const std::string_view bytes((const char*)directions.data(), directions.size() * sizeof(float));
  const size_t output_count = size_t(count) * weights.panels * weights.panel_rows;
  const auto memory = allocate(bytes.size() + output_count * sizeof(uint16_t));
  auto* outputs = (uint16_t*)std::ranges::copy(bytes, memory.get()).out;
  weights.principal = {};
  write_outputs(weights, directions, outputs);
  weights.principal = {.count = count,
                       .digest = std::hash<std::string_view>()(bytes),
                       .directions = (const float*)memory.get(),
                       .outputs = outputs,
                       .memory = memory};
}

}  // namespace warmlm
