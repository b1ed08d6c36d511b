#include "row_ops.h"

#include <algorithm>
#include <cmath>

#include "pool.h"

namespace warmlm {
namespace {

using Inputs = const std::vector<Rows>&;

template <class Body>
void for_each_row(const Batch& batch, int width, const Body& body) {
  const int run = std::max(1, 8192 / width);
  parallel_for((batch.rows + run - 1) / run, size_t(batch.rows) * width / 8, [&](int task) {
    for (int row = task * run; row < std::min(batch.rows, (task + 1) * run); ++row) body(row);
  });
}

const float* optional(Inputs in, size_t index, int row) {
  return index < in.size() ? in[index][row] : nullptr;
}

}  // namespace

RowOp rms_norm_op(const Tier& tier, int size, float eps) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      for (int at = 0; at < out.width; at += size) {
        tier.rms_norm(in[0][row] + at, optional(in, 1, row), eps, out[row] + at, size);
      }
    });
  };
}

RowOp layer_norm_op(const Tier& tier, float eps) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      tier.layer_norm(in[0][row], in[1][row], optional(in, 2, row), eps, out[row], out.width);
    });
  };
}

RowOp activation_op(const Tier& tier, Activation kind) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      tier.activate(kind, in[0][row], optional(in, 1, row), out[row], out.width);
    });
  };
}

RowOp arithmetic_op(const Tier& tier, Arithmetic kind) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width,
                 [&](int row) { tier.combine(kind, in[0][row], in[1][row], out[row], out.width); });
  };
}

RowOp rope_op(const Tier& tier, Rotation shape, float scale) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    Rotation rotation = shape;
    rotation.frequencies = in[2][0];
    for_each_row(batch, out.width, [&](int row) {
      tier.rotate(rotation, in[1].integer(row) * scale, in[0][row], out[row],
                  out.width / rotation.head_size);
    });
  };
}

RowOp join_op() {
  return [](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      float* next = out[row];
      for (const Rows& part : in) next = std::copy_n(part[row], part.width, next);
    });
  };
}

RowOp substitute_op() {
  return [](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      const float* given = batch.tokens[row].given;
      std::copy_n(given ? given : in[0][row], out.width, out[row]);
    });
  };
}

RowOp store_op(const Tier& tier, int layer) {
  return [=, &tier](Inputs in, Rows, const Batch& batch) {
    for_each_row(batch, in[0].width, [&](int row) {
      const LayerCache& cache = batch.tokens[row].layers[layer];
      for (int head = 0; head < cache.heads; ++head) {
        const size_t slot = size_t(head) * cache.slots + batch.tokens[row].position - cache.base;
        tier.to_half(in[0][row] + head * cache.key_size, cache.keys + slot * cache.key_size,
                     cache.key_size);
        tier.to_half(in[1][row] + head * cache.value_size, cache.values + slot * cache.value_size,
                     cache.value_size);
      }
    });
  };
}

RowOp attend_op(const Tier& tier, int layer, int window, float scale) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    std::vector<Head> heads;
    for (int first = 0, end = 0; first < batch.rows; first = end) {  // one sequence's rows
      while (end < batch.rows && batch.tokens[end].layers == batch.tokens[first].layers) ++end;
      const LayerCache& cache = batch.tokens[first].layers[layer];
      const int sharing = in[1].width / cache.key_size / cache.heads;
      for (int h = 0; h < cache.heads; ++h) {
        const size_t slot = size_t(h) * cache.slots;
        Head& head = heads.emplace_back();
        head.kv = {cache.keys + slot * cache.key_size,
                   cache.values + slot * cache.value_size,
                   size_t(cache.key_size),
                   size_t(cache.value_size),
                   cache.key_size,
                   cache.value_size,
                   Float::f16};
        head.queries.reserve((end - first) * sharing);
        for (int row = first; row < end; ++row) {
          const int keys = batch.tokens[row].position + 1 - cache.base;
          for (int q = h * sharing; q < (h + 1) * sharing; ++q) {
            head.queries.push_back({in[1][row] + q * cache.key_size,
                                    out[row] + q * cache.value_size,
                                    window ? std::max(0, keys - window) : 0, keys, nullptr, nullptr,
                                    in.size() > 2 ? in[2][row][q] : -INFINITY});
          }
        }
      }
    }
    attention(tier, heads, scale);
  };
}

}  // namespace warmlm
