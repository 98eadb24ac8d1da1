#pragma once

// ggml's K-quants: a super-block of 256 values has a float16 scale, and each group a sub-scale.

#include "formats/spec.hpp"

namespace packmul::spec {

inline constexpr FormatSpec q2_k{
    .name = "q2_k",
    .block_bytes = 84,
    .layout =
        {.block = 256, .group = 16, .code_bits = 2, .sub_bits = 4, .offset = Offset::Subtracted},
    .scale_byte = 80,
    .offset_byte = 82,
    .fields = {{
        {.count = 256, .byte = 16, .width = 2, .stripe = 32},
        {.part = Part::Subs, .count = 32, .byte = 0, .width = 4, .stripe = 16},
    }},
};

inline constexpr FormatSpec q3_k{
    .name = "q3_k",
    .block_bytes = 110,
    .layout =
        {.block = 256, .group = 16, .code_bits = 3, .code_zero = 4, .sub_bits = 6, .sub_zero = 32},
    .scale_byte = 108,
    .fields = {{
        {.count = 256, .byte = 32, .width = 2, .stripe = 32},
        {.count = 256, .byte = 0, .width = 1, .stripe = 32, .shift = 2},
        {.part = Part::Subs, .count = 16, .byte = 96, .width = 4, .stripe = 8},
        {.part = Part::Subs, .count = 16, .byte = 104, .width = 2, .stripe = 4, .shift = 4},
    }},
};

/// Four bytes that each hold one part of one sub-scale or sub-offset.
consteval Field four_subs(int first, int byte, int bit, int width, int shift) {
  return {Part::Subs, first, 4, byte, bit, width, 4, shift};
}

/// The given code fields, and the 6-bit sub-scales and sub-offsets in bytes 4 to 15.
consteval std::array<Field, 8> with_six_bit_subs(Field low, Field high = {}) {
  return {low,
          high,
          four_subs(0, 4, 0, 6, 0),
          four_subs(4, 12, 0, 4, 0),
          four_subs(4, 4, 6, 2, 4),
          four_subs(8, 8, 0, 6, 0),
          four_subs(12, 12, 4, 4, 0),
          four_subs(12, 8, 6, 2, 4)};
}

inline constexpr FormatSpec q4_k{
    .name = "q4_k",
    .block_bytes = 144,
    .layout = {.block = 256, .code_bits = 4, .sub_bits = 6, .offset = Offset::Subtracted},
    .offset_byte = 2,
    .fields = with_six_bit_subs({.count = 256, .byte = 16, .width = 4, .stripe = 32}),
};

inline constexpr FormatSpec q5_k{
    .name = "q5_k",
    .block_bytes = 176,
    .layout = {.block = 256, .code_bits = 5, .sub_bits = 6, .offset = Offset::Subtracted},
    .offset_byte = 2,
    .fields = with_six_bit_subs({.count = 256, .byte = 48, .width = 4, .stripe = 32},
                                {.count = 256, .byte = 16, .width = 1, .stripe = 32, .shift = 4}),
};

inline constexpr FormatSpec q6_k{
    .name = "q6_k",
    .block_bytes = 210,
    .layout = {.block = 256,
               .group = 16,
               .code_bits = 6,
               .code_zero = 32,
               .sub_bits = 8,
               .sub_zero = 128},
    .scale_byte = 208,
    .fields = {{
        {.count = 256, .byte = 0, .width = 4, .stripe = 64},
        {.count = 256, .byte = 128, .width = 2, .stripe = 32, .shift = 4},
        {.part = Part::Subs, .count = 16, .byte = 192, .width = 8, .stripe = 16, .flip = 0x80},
    }},
};

}  // namespace packmul::spec
