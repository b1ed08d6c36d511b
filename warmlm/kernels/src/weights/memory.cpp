#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <mutex>
#include <system_error>

namespace warmlm {

constexpr size_t kHugePage = 2 << 20;
constexpr size_t kRegionBytes = 64 << 20;

// Layers share regions of huge pages, since decoding walks all of them for each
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

static uint8_t* map_file(int descriptor, size_t size, bool writable) {
  void* start =
      mmap(nullptr, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  madvise(start, size, MADV_HUGEPAGE);  // only some file systems can, and the others refuse
  return (uint8_t*)start;
}

Mapping::Mapping(int descriptor, size_t size, bool writable)
    : size(size), writable(writable), data(map_file(descriptor, size, writable)) {}

Mapping::~Mapping() { munmap(data, size); }

}  // namespace warmlm
