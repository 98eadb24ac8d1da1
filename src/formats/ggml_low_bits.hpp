#pragma once

// ggml's formats for models that were trained to two or three levels. A block has one scale.

#include "formats/spec.hpp"

namespace packmul::spec {

inline constexpr FormatSpec q1_0{
    .name = "q1_0",
    .block_bytes = 18,
    .layout = {.block = 128, .group = 128, .code_bits = 1, .code_zero = 1, .level_step = 2},
    .fit = Fit::Signs,
    .fields = {{{.count = 128, .byte = 2, .width = 1}}},
};

inline constexpr FormatSpec q2_0{
    .name = "q2_0",
    .block_bytes = 18,
    .layout = {.block = 64, .group = 64, .code_bits = 2, .code_zero = 1},
    .fit = Fit::Magnitude,
    .fields = {{{.count = 64, .byte = 2, .width = 2}}},
};

/// formats/base_three.hpp has the places of its codes.
inline constexpr FormatSpec tq1_0{
    .name = "tq1_0",
    .block_bytes = 54,
    .layout =
        {.family = Family::BaseThree, .block = 256, .group = 256, .code_zero = 1, .code_count = 3},
    .fit = Fit::Magnitude,
    .scale_byte = 52,
};

inline constexpr FormatSpec tq2_0{
    .name = "tq2_0",
    .block_bytes = 66,
    .layout = {.block = 256, .group = 256, .code_bits = 2, .code_zero = 1},
    .fit = Fit::Magnitude,
    .scale_byte = 64,
    .fields = {{{.count = 256, .byte = 0, .width = 2, .stripe = 32}}},
};

}  // namespace packmul::spec
