// Memory for packed weights.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace warmlm {

// Returns zeroed memory, aligned to a cache line.
std::shared_ptr<uint8_t> allocate(size_t bytes);

}  // namespace warmlm
