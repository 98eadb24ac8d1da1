#pragma once

#include "formats/spec.hpp"

namespace packmul {

/// Fills `block` with the numbers that best stand for `spec.layout.block` finite `values`. `spec`
/// is an entry of `format_specs`. Each squared error counts times its positive entry in `weights`,
/// unless that is null. Returns false when the values are too large for the format's scale.
bool quantize_block(const FormatSpec& spec, const float* values, const float* weights,
                    Block& block) noexcept;
bool quantize_block(const FormatSpec& spec, const float* values, const float* weights,
                    CodebookBlock& block) noexcept;

}  // namespace packmul
