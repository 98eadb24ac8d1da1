#pragma once

#include "formats/spec.hpp"

namespace packmul {

/// Fills `block` with the numbers that best stand for `spec.layout.block` finite `values`.
/// `spec` is of `Family::Codes`. Returns false when the values are too large for a float16 scale.
/// Deterministic; never allocates or throws.
bool quantize_block(const FormatSpec& spec, const float* values, Block& block) noexcept;

}  // namespace packmul
