#pragma once

#include <array>
#include <cstdint>

#include "formats/layout.hpp"
#include "quantize/numbers.hpp"

namespace packmul::quantizer {

template <Layout L>
inline constexpr int top_code = (1 << L.code_bits) - 1;

template <Layout L>
constexpr float level_of(int code) {
  constexpr auto table = L.table;
  return static_cast<float>(L.has_table ? table[code] : code - L.code_zero);
}

/// Finds the level whose product with a given step is nearest to a value.
template <Layout L>
class Rounder {
 public:
  // Clamping before the division keeps the bounds variable. With constant bounds GCC emits masks
  // and blends instead of a minimum and a maximum, which doubles the time of a search.
  explicit Rounder(float step)
      : inverse_(inverse_or_zero(step)),
        low_(lesser(step * lowest_level, step * highest_level)),
        high_(greater(step * lowest_level, step * highest_level)) {}

  float level(float value) const {
    if constexpr (L.has_table) {
      return cells.levels[cell(value)];
    } else {
      return round_to_even(in_steps(value));
    }
  }

  int code(float value) const {
    if constexpr (L.has_table) {
      return cells.codes[cell(value)];
    } else {
      return static_cast<int>(level(value)) + L.code_zero;
    }
  }

 private:
  static constexpr float lowest_level = level_of<L>(0);
  static constexpr float highest_level = level_of<L>(top_code<L>);

  // Table entries are int8, so the nearest one is the same all through a cell of width one half.
  static constexpr int cell_count = 512;
  static constexpr int zero_cell = cell_count / 2;

  struct Cells {
    std::array<float, cell_count> levels{};
    std::array<std::uint8_t, cell_count> codes{};
  };

  static constexpr Cells cells = [] {
    Cells result;
    int code = 0;
    for (int i = 0; i < cell_count; ++i) {
      while (code < top_code<L> && level_of<L>(code) + level_of<L>(code + 1) <= i - zero_cell) {
        ++code;
      }
      result.levels[i] = level_of<L>(code);
      result.codes[i] = static_cast<std::uint8_t>(code);
    }
    return result;
  }();

  float in_steps(float value) const { return clamp(value, low_, high_) * inverse_; }
  int cell(float value) const { return static_cast<int>(2 * in_steps(value) + zero_cell); }

  float inverse_;
  float low_;
  float high_;
};

}  // namespace packmul::quantizer
