#pragma once

#include "formats/spec.hpp"

namespace packmul::quantizer {

/// `quantize_block` by least squares, for a format in `format_specs` whose fit is `Fit::Search`.
bool fit_search(const FormatSpec& spec, const float* values, const float* weights, Block& block);

}  // namespace packmul::quantizer
