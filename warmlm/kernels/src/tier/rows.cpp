// The table of attention and row kernels. Compiled once for each vector layer.
#include "attention.h"
#include "rowwise.h"

namespace warmlm {

extern const RowKernels WARMLM_TABLE = {
    .attend = attend,
    .rms_norm = rms_norm,
    .layer_norm = layer_norm,
    .rotate = rotate,
    .activate = activate,
    .combine = combine,
    .to_half = to_half,
    .to_float = to_float,
};

}  // namespace warmlm
