// Working memory for the threaded operations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace warmlm {

// Aligned memory that grows and is reused.
class Scratch {
 public:
  template <class T>
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines_.size() < lines) lines_ = std::vector<Line>(lines + lines / 4);
    return (T*)lines_.data();
  }

 private:
  struct alignas(64) Line {
    uint8_t bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace warmlm
