#pragma once

// 4-bit floats (E2M1) with one-byte scales, as ggml lays them out.

#include "formats/spec.hpp"

namespace packmul::spec {

/// Twice the E2M1 values, so that they are whole.
inline constexpr std::array<std::int8_t, 16> fp4_levels{0, 1,  2,  3,  4,  6,  8,  12,
                                                        0, -1, -2, -3, -4, -6, -8, -12};

inline constexpr FormatSpec mxfp4{
    .name = "mxfp4",
    .block_bytes = 17,
    .layout = {.code_bits = 4,
               .scale = Scale::PowerOfTwo,
               .scale_divisor = 2,
               .has_table = true,
               .table = fp4_levels},
    .fit = Fit::Exponent,
    .fields = {{
        {.count = 32, .byte = 1, .width = 4, .stripe = 16},
        {.part = Part::Subs, .count = 1, .byte = 0, .width = 8},
    }},
};

inline constexpr FormatSpec nvfp4{
    .name = "nvfp4",
    .block_bytes = 36,
    .layout = {.block = 64,
               .group = 16,
               .code_bits = 4,
               .scale = Scale::Float8,
               .scale_divisor = 2,
               .has_table = true,
               .table = fp4_levels},
    .fit = Fit::Float8Scales,
    .fields = {{
        {.count = 64, .byte = 4, .width = 4, .stripe = 8},
        {.part = Part::Subs, .count = 4, .byte = 0, .width = 8, .stripe = 4},
    }},
};

}  // namespace packmul::spec
