#pragma once

#include "formats/layout.hpp"

namespace packmul::quantizer {

/// `quantize_block` by least squares, for any layout of `Family::Codes`.
bool fit_search(const Layout& layout, const float* values, Block& block);

}  // namespace packmul::quantizer
