#pragma once

// The quantizers for 4-bit floats. Each returns false when the values are too large.

#include "formats/layout.hpp"

namespace packmul::quantizer {

/// mxfp4, by ggml's rule: the largest values may be clipped, and ties go toward zero.
bool fit_exponent(const float* values, const float* weights, Block& block);
/// nvfp4. ggml's choice of scale is among those tried.
bool fit_float8_scales(const float* values, const float* weights, Block& block);

}  // namespace packmul::quantizer
