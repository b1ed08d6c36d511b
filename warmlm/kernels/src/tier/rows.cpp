// The table of attention and row kernels. Compiled once for each vector layer.
#include "attention.h"
#include "attention_bf16.h"
#include "elementwise.h"
#include "recurrence.h"
#include "rowwise.h"

namespace warmlm {

extern const RowKernels WARMLM_TABLE = {
    .lanes = kLanes,
    .elementwise = kElementwise,
    .attend = attend,
    .attend_in_bf16 = attend_in_bf16,
    .convolve = convolve,
    .attend_linearly = attend_linearly,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate = rotate,
    .softmax = softmax,
    .sum = sum,
    .to_half = to_half,
    .quantize_kv = quantize_kv,
    .rotate_groups = rotate_groups,
    .to_float = to_float,
};

}  // namespace warmlm
