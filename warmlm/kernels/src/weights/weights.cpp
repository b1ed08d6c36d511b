#include "weights.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "../pool.h"

namespace warmlm {
namespace {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kRegionBytes = 64 << 20;

size_t size_of(Float type) { return type == Float::f32 ? 4 : 2; }

// Zeroed memory. Layers share regions of huge pages, since decoding walks all of them for each
// token and most are smaller than one such page. A region is freed with its last layer.
std::shared_ptr<uint8_t> allocate(size_t bytes) {
  static std::mutex mutex;
  static std::weak_ptr<uint8_t> latest;
  static uint8_t *next, *end;
  std::lock_guard lock(mutex);
  bytes = (bytes + 63) / 64 * 64;
  auto region = latest.lock();
  if (!region || size_t(end - next) < bytes) {
    const size_t size = std::max(bytes, kRegionBytes) + kHugePage;
    void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    madvise(start, size, MADV_HUGEPAGE);
    region.reset((uint8_t*)start, [size](uint8_t* p) { munmap(p, size); });
    latest = region;
    next = region.get() + (-uintptr_t(start) % kHugePage);
    end = region.get() + size;
  }
  next += bytes;
  return {region, next - bytes};
}

size_t code_bytes(const Format& format, int panel_rows) {
  return size_t(panel_rows) * format.group * format.bits / 8;
}

Format format_for(const Source& source, int panel_rows) {
  // A group of 128 is stored as two of 64: wider groups of activations would round too coarsely.
  Format format = {source.bits, std::min(source.group, 64), source.type, source.columns, 0, 0};
  const size_t floats = panel_rows * size_of(source.type);
  format.record_bytes = source.bits ? code_bytes(format, panel_rows) + 2 * floats : floats;
  format.panel_bytes = format.record_bytes * (source.columns / std::max(format.group, 1));
  return format;
}

// MLX's word has column i in nibble i. Ours has it in nibble 2i, and column 4 + i in 2i + 1.
uint32_t interleave_nibbles(uint32_t word) {
  uint32_t swap = (word ^ word >> 8) & 0x0000ff00;
  word ^= swap ^ swap << 8;
  swap = (word ^ word >> 4) & 0x00f000f0;
  return word ^ swap ^ swap << 4;
}

int float_slot(Float type, int lane, int lanes) {
  return type == Float::bf16 ? lane % (lanes / 2) * 2 + lane / (lanes / 2) : lane;
}

// Copies one row into its lane of a panel. T is an integer as wide as the source's floats.
template <class T>
void pack_row(const Source& source, const Format& format, size_t row, uint8_t* panel, int lane,
              int lanes) {
  if (!format.bits) {
    const T* values = (const T*)source.weights + row * source.columns;
    T* slot = (T*)panel + float_slot(format.type, lane, lanes);
    for (int i = 0; i < source.columns; ++i) slot[size_t(i) * lanes] = values[i];
    return;
  }
  const int words = format.group * format.bits / 32;
  const auto* codes = (const uint32_t*)source.weights + row * source.columns * format.bits / 32;
  for (int column = 0; column < source.columns; column += format.group) {
    for (int i = 0; i < words; ++i, ++codes) {
      ((uint32_t*)panel)[i * lanes + lane] =
          format.bits == 4 ? interleave_nibbles(*codes) : *codes ^ 0x80808080;
    }
    const size_t group = (row * source.columns + column) / source.group;
    T* floats = (T*)(panel + code_bytes(format, lanes));
    floats[lane] = ((const T*)source.scales)[group];
    floats[lanes + lane] = ((const T*)source.biases)[group];
    panel += format.record_bytes;
  }
}

}  // namespace

Weights::Weights(const Tier& tier, const Source& source)
    : tier(tier),
      format(format_for(source, tier.matmul->panel_rows)),
      count(source.count),
      rows(source.rows),
      columns(source.columns),
      panels((rows + tier.matmul->panel_rows - 1) / tier.matmul->panel_rows),
      data_(allocate(bytes())) {
  const int lanes = tier.matmul->panel_rows;
  const auto pack = source.type == Float::f32 ? pack_row<uint32_t> : pack_row<uint16_t>;
  parallel_for(count * panels, bytes(), [&](int index) {
    const int matrix = index / panels, first = index % panels * lanes;
    for (int lane = 0; lane < std::min(lanes, rows - first); ++lane) {
      pack(source, format, size_t(matrix) * rows + first + lane,
           data_.get() + index * format.panel_bytes, lane, lanes);
    }
  });
}

void Weights::read_row(int row, float* out) const {
  const int lanes = tier.matmul->panel_rows, lane = row % lanes;
  const uint8_t* record = panel(0, row / lanes);
  const size_t size = size_of(format.type);
  if (!format.bits) {
    constexpr int kRun = 256;
    alignas(float) uint8_t gathered[kRun * sizeof(float)];
    for (int first = 0; first < format.columns; first += kRun) {
      const int run = std::min(kRun, format.columns - first);
      for (int i = 0; i < run; ++i, record += format.record_bytes) {
        std::memcpy(gathered + i * size, record + float_slot(format.type, lane, lanes) * size,
                    size);
      }
      tier.to_float(format.type, gathered, out + first, run);
    }
    return;
  }
  for (int column = 0; column < format.columns; column += format.group) {
    float scale, bias;
    const uint8_t* floats = record + code_bytes(format, lanes);
    tier.to_float(format.type, floats + lane * size, &scale, 1);
    tier.to_float(format.type, floats + (lanes + lane) * size, &bias, 1);
    for (int i = 0; i < format.group; ++i) {
      const uint8_t byte = record[(i * format.bits / 32 * lanes + lane) * 4 + i % 4];
      const int code = format.bits == 8 ? byte ^ 0x80 : byte >> (i & 4) & 15;
      out[column + i] = scale * code + bias;
    }
    record += format.record_bytes;
  }
}

}  // namespace warmlm
