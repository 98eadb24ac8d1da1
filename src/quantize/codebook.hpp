#pragma once

#include "formats/spec.hpp"

namespace packmul::quantizer {

/// As `quantize_block`, for `Family::Codebook`.
bool fit_codebook(const FormatSpec& spec, const float* values, const float* weights,
                  CodebookBlock& block);

}  // namespace packmul::quantizer
