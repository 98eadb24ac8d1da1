#pragma once

#include "formats/layout.hpp"

namespace packmul::quantizer {

/// The least weighted squared error, for formats of two to four levels and one scale.
bool fit_few_levels(const Layout& layout, const float* values, const float* weights, Block& block);

}  // namespace packmul::quantizer
