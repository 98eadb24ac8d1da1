#pragma once

// Formats whose size of groups and type of scales are options. Any row length fits, since the last
// group may be short. docs/formats.md gives their public bytes.

#include "formats/spec.hpp"

namespace packmul::spec {

consteval FormatSpec grouped(std::string_view name, Element element, int bits, Grouping groups) {
  return {.name = name,
          .block_bytes = 1,
          .layout = {.group = least_group,
                     .code_bits = bits,
                     .code_zero = element == Element::Integers ? 1 << (bits - 1) : 0,
                     .scale = Scale::Grouped,
                     .element = element},
          .groups = groups};
}

inline constexpr Grouping with_zero_points{
    .values = 128, .scale_type = ScaleType::Float16, .has_zero_points = true};
inline constexpr Grouping bitsandbytes_blocks{.values = 64};
inline constexpr Grouping whole_rows{.values = whole_row, .scaling = Scaling::Row};
inline constexpr Grouping microscaling{.values = 32, .scale_type = ScaleType::E8M0};

inline constexpr FormatSpec int2 = grouped("int2", Element::Integers, 2, with_zero_points);
inline constexpr FormatSpec int3 = grouped("int3", Element::Integers, 3, with_zero_points);
inline constexpr FormatSpec int4 = grouped("int4", Element::Integers, 4, with_zero_points);
/// What options make of int8.
inline constexpr FormatSpec int8_in_groups =
    grouped("int8", Element::Integers, 8, with_zero_points);

inline constexpr FormatSpec nf4 = grouped("nf4", Element::Nf4, 4, bitsandbytes_blocks);
inline constexpr FormatSpec bnb_fp4 = grouped("bnb_fp4", Element::BnbFp4, 4, bitsandbytes_blocks);

inline constexpr FormatSpec fp8 = grouped("fp8", Element::E4M3, 8, whole_rows);
inline constexpr FormatSpec fp8_e5m2 = grouped("fp8_e5m2", Element::E5M2, 8, whole_rows);

inline constexpr FormatSpec mxfp8 = grouped("mxfp8", Element::E4M3, 8, microscaling);
inline constexpr FormatSpec mxfp8_e5m2 = grouped("mxfp8_e5m2", Element::E5M2, 8, microscaling);
inline constexpr FormatSpec mxfp6 = grouped("mxfp6", Element::E4M3, 6, microscaling);
inline constexpr FormatSpec mxfp6_e3m2 = grouped("mxfp6_e3m2", Element::E5M2, 6, microscaling);
inline constexpr FormatSpec mxint8 = grouped("mxint8", Element::Integers, 8, microscaling);

}  // namespace packmul::spec
