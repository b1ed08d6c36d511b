#include "all_sum.h"

#include <algorithm>

namespace warmlm {
namespace {

// The other machine's rows, in a group of two. That is one trip over the network, where a ring's
// sum is two. Both send before either receives, so `own` must fit the sockets' buffers.
mx::array swap(const mx::array& own, const mx::distributed::Group& group) {
  mx::async_eval({mx::distributed::send(own, 1 - group.rank(), group)});
  return mx::distributed::recv_like(own, 1 - group.rank(), group);
}

}  // namespace

// The rows go in pieces: for larger ones the ring's
// threads, which spin, starve each other of a core.
RowOp all_sum_op(const Tier& tier, mx::distributed::Group group) {
  constexpr size_t kSwapBytes = 64 << 10, kSumBytesEach = 256 << 10;
  const ElementwiseFunction add = elementwise_function(tier, "Add");
  return [=](const std::vector<Rows>& in, Rows out, const Batch& batch) {
    const size_t width = out.width, row_bytes = width * sizeof(float);
    const bool swaps = group.size() == 2 && row_bytes <= kSwapBytes;
    const int most =
        std::max<size_t>(1, (swaps ? kSwapBytes : group.size() * kSumBytesEach) / row_bytes);
    for (int first = 0; first < batch.rows; first += most) {
      const int rows = std::min(most, batch.rows - first);
      mx::array own(mx::allocator::malloc(rows * row_bytes), {rows, out.width}, mx::float32);
      for (int row = 0; row < rows; ++row)
        std::copy_n(in[0][first + row], width, own.data<float>() + row * width);
      mx::array got = swaps ? swap(own, group) : mx::distributed::all_sum(own, group);
      got.eval();
      for (int row = 0; row < rows; ++row) {
        const float* part = got.data<float>() + row * width;
        if (swaps) {
          const Operand both[] = {{in[0][first + row], false}, {part, false}};
          add(both, out[first + row], width);
        } else {
          std::copy_n(part, width, out[first + row]);
        }
      }
    }
  };
}

}  // namespace warmlm
