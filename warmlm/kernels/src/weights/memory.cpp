#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <csignal>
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

// A signal handler may take no lock, so the live mappings are in a fixed array of atomics.
struct Guarded {
  std::atomic<uint8_t*> data;
  std::atomic<size_t> size;
};
static std::array<Guarded, 256> guarded;
static std::atomic<int> lost_count;
static struct sigaction earlier_handler;

static void on_bus_error(int signal, siginfo_t* info, void*) {
  const auto* address = (const uint8_t*)info->si_addr;
  for (const Guarded& mapping : guarded) {
    uint8_t* data = mapping.data;
    const size_t size = mapping.size;
    if (!data || address < data || address >= data + size) continue;
    lost_count++;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
    if (mmap(data, size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED) return;
  }
  sigaction(signal, &earlier_handler, nullptr);  // the fault is not ours
  raise(signal);
}

static void guard(uint8_t* data, size_t size) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_handler);
  });
  for (Guarded& mapping : guarded) {
    uint8_t* unused = nullptr;
    if (mapping.data.compare_exchange_strong(unused, data)) {
      mapping.size = size;
      return;
    }
  }
  munmap(data, size);
  throw std::system_error(ENOMEM, std::generic_category());
}

int lost_mappings() { return lost_count; }

Mapping::Mapping(int descriptor, size_t size, bool writable)
    : size(size), writable(writable), data(map_file(descriptor, size, writable)) {
  guard(data, size);
}

void Mapping::release(size_t offset, size_t bytes) const {
  const size_t start = offset / kHugePage * kHugePage;
  madvise(data + start, std::min(offset + bytes, size) - start, MADV_DONTNEED);
}

Mapping::~Mapping() {
  for (Guarded& mapping : guarded) {
    if (mapping.data != data) continue;
    mapping.size = 0;
    mapping.data = nullptr;
  }
  munmap(data, size);
}

}  // namespace warmlm
