// The steps that combine the numbers along an axis.
#include "ops.h"

namespace warmlm {

RowOp reduce_op(const Tier& tier, const std::string& function, int size, int inner) {
  if (function == "Add" && inner == 1) {
    return [=, &tier](Inputs in, Rows out, const Batch& batch) {
      for_each_row(batch, in[0].width, [&](int row) {
        for (int i = 0; i < out.width; ++i) out[row][i] = tier.sum(in[0][row] + i * size, size);
      });
    };
  }
  const ElementwiseFunction combine = elementwise_function(tier, function);
  return [=](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, in[0].width, [&](int row) {
      for (int start = 0; start < out.width; start += inner) {
        const float* parts = in[0][row] + start * size;
        float* result = out[row] + start;
        std::copy_n(parts, inner, result);
        for (int i = 1; i < size; ++i) {
          const Operand both[] = {{result, false}, {parts + i * inner, false}};
          combine(both, result, inner);
        }
      }
    });
  };
}

RowOp softmax_op(const Tier& tier, int size) {
  return [=, &tier](Inputs in, Rows out, const Batch& batch) {
    for_each_row(batch, out.width, [&](int row) {
      for (int start = 0; start < out.width; start += size) {
        tier.softmax(in[0][row] + start, out[row] + start, size);
      }
    });
  };
}

}  // namespace warmlm
