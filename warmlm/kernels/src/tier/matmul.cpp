// The table of matrix kernels. Compiled once for each tier.
#include "matmul.h"

namespace warmlm {

extern const MatmulKernels WARMLM_TABLE = {kPanelRows, tile_rows, quantize_row, multiply_panel};

}  // namespace warmlm
