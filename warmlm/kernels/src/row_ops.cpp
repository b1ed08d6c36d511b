#include "row_ops.h"

#include <stdexcept>
#include <string>

namespace warmlm {
namespace {

const float* optional(Inputs in, size_t index, int row) {
  return index < in.size() ? in[index][row] : nullptr;
}

}  // namespace

ElementwiseFunction elementwise_function(const Tier& tier, std::string_view name) {
  for (const NamedFunction* entry = tier.elementwise; entry->name; ++entry) {
    if (entry->name == name) return entry->function;
  }
  throw std::invalid_argument("there is no elementwise function " + std::string(name));
}

RowOp rms_norm_op(const Tier& tier, int size, float eps) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      for (int at = 0; at < out.width; at += size) {
        tier.rms_norm(in[0][row] + at, optional(in, 1, row), eps, out[row] + at, size);
      }
    });
  };
}

RowOp layer_norm_op(const Tier& tier, int size, float eps) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      for (int at = 0; at < out.width; at += size) {
        tier.layer_norm(in[0][row] + at, in[1][row], optional(in, 2, row), eps, out[row] + at,
                        size);
      }
    });
  };
}

RowOp function_op(ElementwiseFunction function) {
  return [=](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      Operand operands[kMaxOperands];
      for (size_t i = 0; i < in.size(); ++i) operands[i] = {in[i][row], false};
      function(operands, out[row], out.width);
    });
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

}  // namespace warmlm
