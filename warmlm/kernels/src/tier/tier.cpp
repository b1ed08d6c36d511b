// Compiled once for each instruction set, with WARMLM_TIER and WARMLM_VECTOR_LAYER naming it.
#include "attention.h"
#include "matmul.h"
#include "rowwise.h"

namespace warmlm {

extern const Tier WARMLM_TIER = {kName,   kPanelRows, tile_rows,  quantize_row, multiply_panel,
                                 attend,  rms_norm,   layer_norm, rotate,       activate,
                                 combine, to_half,    to_float};

}  // namespace warmlm
