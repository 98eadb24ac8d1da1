#pragma once

// ggml's IQ1 to IQ3 formats: each 4 or 8 values are an entry of a codebook, with flags for their
// signs or, in IQ1, for a small shift.

#include "formats/spec.hpp"

namespace packmul::spec {

using Levels = std::array<std::int8_t, 16>;

/// Eight times -1, 0 or 1, shifted up or down by an eighth.
inline constexpr Levels iq1_levels{-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
inline constexpr Levels iq2_levels{8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
inline constexpr Levels iq3_xxs_levels{4,  12,  20,  28,  36,  44,  52,  62,
                                       -4, -12, -20, -28, -36, -44, -52, -62};
inline constexpr Levels iq3_s_levels{1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

consteval Layout codebook_layout(int group, int sub_bits, int scale_divisor, const Levels& levels,
                                 CodebookLayout codebook) {
  return {.family = Family::Codebook,
          .block = 256,
          .group = group,
          .code_bits = 4,
          .scale_divisor = scale_divisor,
          .sub_bits = sub_bits,
          .has_table = true,
          .table = levels,
          .codebook = codebook};
}

inline constexpr BitField leading_scale{.part = Member::Scale, .count = 4, .width = 4};

inline constexpr FormatSpec iq1_s{
    .name = "iq1_s",
    .block_bytes = 50,
    .layout = codebook_layout(32, 3, 8, iq1_levels, {Codebook::Iq1, 11, 8, Flags::EachGroup}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 32, .byte = 2, .width = 8},
        {.part = Member::HighIndices, .count = 32, .byte = 34, .width = 3, .run = 4, .stride = 16},
        {.part = Member::Subs, .count = 8, .byte = 34, .bit = 12, .width = 3, .stride = 16},
        {.part = Member::Flags, .count = 8, .byte = 34, .bit = 15, .width = 1, .stride = 16},
    }},
};

inline constexpr FormatSpec iq1_m{
    .name = "iq1_m",
    .block_bytes = 56,
    .layout = codebook_layout(16, 3, 8, iq1_levels, {Codebook::Iq1, 11, 8, Flags::EachEight}),
    .bit_fields = {{
        {.part = Member::Scale, .count = 4, .byte = 48, .bit = 12, .width = 4, .stride = 16},
        {.part = Member::LowIndices, .count = 32, .byte = 0, .width = 8},
        {.part = Member::HighIndices, .count = 32, .byte = 32, .width = 3, .stride = 4},
        {.part = Member::Subs, .count = 16, .byte = 48, .width = 3, .run = 4, .stride = 16},
        {.part = Member::Flags, .count = 32, .byte = 32, .bit = 3, .width = 1, .stride = 4},
    }},
};

inline constexpr FormatSpec iq2_xxs{
    .name = "iq2_xxs",
    .block_bytes = 66,
    .layout = codebook_layout(32, 4, 8, iq2_levels, {Codebook::Iq2Xxs, 8, 8, Flags::SevenOfEight}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 32, .byte = 2, .width = 8, .run = 4, .stride = 64},
        {.part = Member::Subs, .count = 8, .byte = 6, .bit = 28, .width = 4, .stride = 64},
        {.part = Member::Flags, .count = 32, .byte = 6, .width = 7, .run = 4, .stride = 64},
    }},
};

inline constexpr FormatSpec iq2_xs{
    .name = "iq2_xs",
    .block_bytes = 74,
    .layout = codebook_layout(16, 4, 8, iq2_levels, {Codebook::Iq2Xs, 9, 8, Flags::SevenOfEight}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 32, .byte = 2, .width = 8, .stride = 16},
        {.part = Member::HighIndices, .count = 32, .byte = 2, .bit = 8, .width = 1, .stride = 16},
        {.part = Member::Subs, .count = 16, .byte = 66, .width = 4},
        {.part = Member::Flags, .count = 32, .byte = 2, .bit = 9, .width = 7, .stride = 16},
    }},
};

inline constexpr FormatSpec iq2_s{
    .name = "iq2_s",
    .block_bytes = 82,
    .layout = codebook_layout(16, 4, 8, iq2_levels, {Codebook::Iq2S, 10, 8, Flags::EachValue}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 32, .byte = 2, .width = 8},
        {.part = Member::HighIndices, .count = 32, .byte = 66, .width = 2},
        {.part = Member::Subs, .count = 16, .byte = 74, .width = 4},
        {.part = Member::Flags, .count = 32, .byte = 34, .width = 8},
    }},
};

inline constexpr FormatSpec iq3_xxs{
    .name = "iq3_xxs",
    .block_bytes = 98,
    .layout =
        codebook_layout(32, 4, 4, iq3_xxs_levels, {Codebook::Iq3Xxs, 8, 4, Flags::SevenOfEight}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 64, .byte = 2, .width = 8},
        {.part = Member::Subs, .count = 8, .byte = 66, .bit = 28, .width = 4, .stride = 32},
        {.part = Member::Flags, .count = 32, .byte = 66, .width = 7, .run = 4, .stride = 32},
    }},
};

inline constexpr FormatSpec iq3_s{
    .name = "iq3_s",
    .block_bytes = 110,
    .layout = codebook_layout(32, 4, 1, iq3_s_levels, {Codebook::Iq3S, 9, 4, Flags::EachValue}),
    .bit_fields = {{
        leading_scale,
        {.part = Member::LowIndices, .count = 64, .byte = 2, .width = 8},
        {.part = Member::HighIndices, .count = 64, .byte = 66, .width = 1},
        {.part = Member::Subs, .count = 8, .byte = 106, .width = 4},
        {.part = Member::Flags, .count = 32, .byte = 74, .width = 8},
    }},
};

}  // namespace packmul::spec
