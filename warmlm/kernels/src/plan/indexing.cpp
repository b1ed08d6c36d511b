// The steps that move numbers about: copies, lookups and sorting.
#include <bit>
#include <stdexcept>

#include "../scratch.h"
#include "ops.h"

namespace warmlm {
namespace {

// A negative index counts from the end. One that is out of range must still stay in the buffer.
int index_within(float index, int size) {
  const float wrapped = index < 0 ? index + size : index;
  return wrapped > 0 ? int(std::min<float>(wrapped, size - 1)) : 0;
}

// Packs a number and its index into an integer that sorts by the number, and then by the index.
uint64_t sort_key(float number, int index) {
  const uint32_t bits = std::bit_cast<uint32_t>(number);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 1u << 31;
  return uint64_t(ordered) << 32 | index;
}

}  // namespace

RowOp copy_op(std::vector<Columns> runs) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      float* next = out[row];
      for (const Columns& run : runs) {
        next = std::copy_n(in[run.buffer][row] + run.offset, run.width, next);
      }
    });
  };
}

RowOp take_op(int choices, int width) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    const int groups = in[0].width / choices / width;
    const int each = in[1].width / groups;
    for_each_row(batch, out.width, [&](int row) {
      for (int i = 0; i < in[1].width; ++i) {
        const size_t entry = i / each * choices + index_within(in[1][row][i], choices);
        std::copy_n(in[0][row] + entry * width, width, out[row] + i * width);
      }
    });
  };
}

RowOp put_op(int choices) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    const int each = in[1].width / (out.width / choices);
    for_each_row(batch, out.width, [&](int row) {
      std::copy_n(in[0][row], out.width, out[row]);
      for (int i = 0; i < in[1].width; ++i) {
        out[row][i / each * choices + index_within(in[1][row][i], choices)] = in[2][row][i];
      }
    });
  };
}

RowOp rank_op(int size, int kth) {
  constexpr int kWorkForEachNumber = 64;
  return [=](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width * kWorkForEachNumber, [&](int row) {
      thread_local Scratch scratch;
      uint64_t* const keys = scratch.get<uint64_t>(size);
      for (int start = 0; start < out.width; start += size) {
        for (int i = 0; i < size; ++i) keys[i] = sort_key(in[0][row][start + i], i);
        if (kth < 0) {
          std::sort(keys, keys + size);
        } else {
          std::nth_element(keys, keys + kth, keys + size);
        }
        for (int i = 0; i < size; ++i) out[row][start + i] = uint32_t(keys[i]);
      }
    });
  };
}

RowOp substitute_op(int start) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      const Span& span = *batch.tokens[row].span;
      const float* source = in[0][row];
      if (!span.embeddings.empty()) {
        const auto given = span.embeddings[batch.tokens[row].index];
        if (!given.empty() && std::ssize(given) < start + out.width) {
          throw std::invalid_argument("an embedding is too short for the model");
        }
        if (!given.empty()) source = given.data() + start;
      }
      std::copy_n(source, out.width, out[row]);
    });
  };
}

}  // namespace warmlm
