#pragma once

// Which layouts can be multiplied in integers, and how. Everything here runs at compile time.

#include "formats/levels.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

template <Layout L>
inline constexpr bool has_float_table = L.element == Element::Nf4 || L.element == Element::BnbFp4;

template <Layout L>
inline constexpr bool has_byte_levels =
    !holds_small_floats(L) && (!has_float_table<L> || float_table<L.element>.multiplier > 0);

/// How integer kernels see a grouped format: no group divides a step, and a table's levels are
/// rounded to bytes.
template <Layout L>
inline constexpr Layout in_integers = [] {
  Layout layout = L;
  layout.group = step_columns;
  if constexpr (has_float_table<L>) {
    layout.element = Element::Integers;
    layout.has_table = true;
    layout.scale_divisor = float_table<L.element>.multiplier;
    for (int code = 0; code < 16; ++code) {
      const float level = float_table<L.element>.levels[code] * layout.scale_divisor;
      layout.table[code] = static_cast<std::int8_t>(level + (level < 0 ? -0.5F : 0.5F));
    }
  }
  return layout;
}();

}  // namespace packmul
