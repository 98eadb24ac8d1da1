#pragma once

// ggml's 4-bit formats whose levels are spaced more closely near zero.

#include "formats/spec.hpp"

namespace packmul::spec {

/// Ascending, as the search for scales needs them.
inline constexpr std::array<std::int8_t, 16> iq4_levels{-127, -104, -83, -65, -49, -35, -22, -10,
                                                        1,    13,   25,  38,  53,  69,  89,  113};

inline constexpr FormatSpec iq4_nl{
    .name = "iq4_nl",
    .block_bytes = 18,
    .layout = {.code_bits = 4, .has_table = true, .table = iq4_levels},
    .fields = {{{.count = 32, .byte = 2, .width = 4, .stripe = 16}}},
};

inline constexpr FormatSpec iq4_xs{
    .name = "iq4_xs",
    .block_bytes = 136,
    .layout = {.block = 256,
               .code_bits = 4,
               .sub_bits = 6,
               .sub_zero = 32,
               .has_table = true,
               .table = iq4_levels},
    .fields = {{
        {.count = 256, .byte = 8, .width = 4, .stripe = 16},
        {.part = Part::Subs, .count = 8, .byte = 4, .width = 4},
        {.part = Part::Subs, .count = 8, .byte = 2, .width = 2, .shift = 4},
    }},
};

}  // namespace packmul::spec
