#pragma once

// Signed bytes with a float32 scale for each row. Any row length fits. docs/formats.md gives their
// public bytes.

#include "formats/spec.hpp"

namespace packmul::spec {

inline constexpr FormatSpec int8{
    .name = "int8",
    .block_bytes = 1,
    .layout = {.group = 256, .code_bits = 8, .code_zero = 128, .scale = Scale::Row},
    .fit = Fit::Magnitude,
};

/// The same values, of which only blocks that are not all zero are stored.
inline constexpr FormatSpec sparse_int8{
    .name = "sparse_int8",
    .block_bytes = 1,
    .layout = int8.layout,
    .fit = Fit::Magnitude,
    .is_sparse = true,
};

}  // namespace packmul::spec
