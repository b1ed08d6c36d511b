// Multiplies one panel, between two calls of `mark`, for arm_cycles.py to trace.
// The arguments are a GGUF format, the input rows and the columns. No branch depends on the data.
#include <cstdlib>
#include <cstring>

#include "tier/integer_matmul.h"
#include "weights/pack.h"

extern "C" [[gnu::noipa]] void mark() {}

namespace {

alignas(kCacheLine) uint8_t panel[1 << 20], input[1 << 20], scratch[1 << 20];
float results[kPanelRows];
float* outputs[512];

consteval Format format_named(const char* mode) {
  for (const Format& format : kFormats) {
    if (__builtin_strcmp(format.mode, mode) == 0) {
      return {nullptr, format.block_columns, format.block_bytes, format.layout};
    }
  }
  return {};
}

template <Format F>
void multiply(int rows, int columns) {
  const Kernel& kernel = IntegerKernel<F.layout>::kKernel;
  const Geometry geometry = geometry_of(F, Float::f16, columns, kPanelRows);
  const PanelJob job = {.geometry = &geometry,
                        .panel = panel,
                        .input = input,
                        .rows = rows,
                        .tiles = (rows - 1) / kernel.tile_rows(rows) + 1,
                        .outputs = outputs,
                        .width = kPanelRows,
                        .gain = 1,
                        .scratch = scratch};
  mark();
  kernel.multiply(job);
  mark();
}

}  // namespace

int main(int, char** arguments) {
  for (float*& output : outputs) output = results;
  const auto run_if = [&](const char* mode, void (*run)(int, int)) {
    if (std::strcmp(arguments[1], mode) == 0) run(std::atoi(arguments[2]), std::atoi(arguments[3]));
  };
  run_if("q4_0", multiply<format_named("q4_0")>);
  run_if("q8_0", multiply<format_named("q8_0")>);
  run_if("q4_k", multiply<format_named("q4_k")>);
  run_if("q6_k", multiply<format_named("q6_k")>);
}
