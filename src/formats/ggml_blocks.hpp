#pragma once

// ggml's formats with one float16 scale for each 32 values.

#include "formats/spec.hpp"

namespace packmul::spec {

inline constexpr FormatSpec q4_0{
    .name = "q4_0",
    .block_bytes = 18,
    .layout = {.code_bits = 4, .code_zero = 8},
    .fit = Fit::Extreme,
    .fields = {{{.count = 32, .byte = 2, .width = 4, .stripe = 16}}},
};

inline constexpr FormatSpec q4_1{
    .name = "q4_1",
    .block_bytes = 20,
    .layout = {.code_bits = 4, .offset = Offset::Added},
    .fit = Fit::Range,
    .offset_byte = 2,
    .fields = {{{.count = 32, .byte = 4, .width = 4, .stripe = 16}}},
};

inline constexpr FormatSpec q5_0{
    .name = "q5_0",
    .block_bytes = 22,
    .layout = {.code_bits = 5, .code_zero = 16},
    .fit = Fit::Extreme,
    .fields = {{
        {.count = 32, .byte = 6, .width = 4, .stripe = 16},
        {.count = 32, .byte = 2, .width = 1, .shift = 4},
    }},
};

inline constexpr FormatSpec q5_1{
    .name = "q5_1",
    .block_bytes = 24,
    .layout = {.code_bits = 5, .offset = Offset::Added},
    .fit = Fit::Range,
    .offset_byte = 2,
    .fields = {{
        {.count = 32, .byte = 8, .width = 4, .stripe = 16},
        {.count = 32, .byte = 4, .width = 1, .shift = 4},
    }},
};

inline constexpr FormatSpec q8_0{
    .name = "q8_0",
    .block_bytes = 34,
    .layout = {.code_bits = 8, .code_zero = 128},
    .fit = Fit::Magnitude,
    .fields = {{{.count = 32, .byte = 2, .width = 8, .stripe = 32, .flip = 0x80}}},
};

}  // namespace packmul::spec
