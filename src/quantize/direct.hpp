#pragma once

// Fits whose bytes are fixed by rule. Each is a `quantize_block` for a layout with linear levels
// and no sub-scales.

#include "formats/layout.hpp"

namespace packmul::quantizer {

bool fit_extreme(const Layout& layout, const float* values, Block& block);
bool fit_magnitude(const Layout& layout, const float* values, Block& block);
bool fit_signs(const Layout& layout, const float* values, Block& block);
bool fit_range(const Layout& layout, const float* values, Block& block);

}  // namespace packmul::quantizer
