#pragma once

// Plain numbers. A block is one value, so any row length fits.

#include "formats/spec.hpp"

namespace packmul::spec {

inline constexpr FormatSpec f16{
    .name = "f16",
    .block_bytes = 2,
    .layout = {.family = Family::Float16, .block = 1},
};

inline constexpr FormatSpec bf16{
    .name = "bf16",
    .block_bytes = 2,
    .layout = {.family = Family::BFloat16, .block = 1},
};

inline constexpr FormatSpec f32{
    .name = "f32",
    .block_bytes = 4,
    .layout = {.family = Family::Float32, .block = 1},
};

}  // namespace packmul::spec
