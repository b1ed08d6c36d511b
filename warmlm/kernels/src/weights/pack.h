// Moves a checkpoint's weights into the panels of layout.h.
#pragma once

#include "formats.h"

namespace warmlm {

Geometry geometry_of(const Format& format, Float affine_type, int columns, int panel_rows);

// Fills `panels`, which must be zeroed, with every matrix of `source`.
void pack(const Format& format, const Source& source, int panel_rows, uint8_t* panels);

}  // namespace warmlm
