// Memory for packed weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace warmlm {

// Returns zeroed memory, aligned to a cache line.
std::shared_ptr<uint8_t> allocate(size_t bytes);

// A file in memory, which processes share. Throws `system_error` if it can't be mapped.
class Mapping {
 public:
  Mapping(int descriptor, size_t size, bool writable);
  Mapping(const Mapping&) = delete;
  ~Mapping();

  // Takes these bytes' pages out of the process's memory. The file keeps their contents.
  void release(size_t offset, size_t bytes) const;

  const size_t size;
  const bool writable;
  uint8_t* const data;
};

// Reading a mapped page that its file has lost, by truncation or a disk error, raises SIGBUS. The
// mapping is then replaced by zeros, so that the process lives. Returns how often that has
// happened.
int lost_mappings();

}  // namespace warmlm
