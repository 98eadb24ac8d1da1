#pragma once

// Where a search starts. A trial pins a group's outermost values to levels near the ends of the
// grid. Beyond an end they are clipped for a finer step; within it the step is coarser, but the
// other values may fall closer to levels, so the more levels there are, the further it pays to go.

#include <array>

#include "formats/layout.hpp"
#include "quantize/rounder.hpp"

namespace packmul::quantizer {

/// Without an offset: the level, whole or not, for the value of largest magnitude.
template <Layout L, bool Weighted>
consteval auto extreme_trials() {
  // In codes. A spacing far from any simple fraction puts the values at a new phase each time.
  constexpr float spacing = 0.28F;
  constexpr int per_end = L.code_bits <= 4 && (L.has_table || !Weighted) ? 6 : 14;
  // With weights, the outermost value may count for little.
  constexpr int outside =
      Weighted && L.code_bits <= 4 && !L.has_table ? 7 : (per_end > 6 || L.has_table ? 2 : 1);
  // Linear levels look the same from either end, but for one more at the low end.
  constexpr int ends = L.has_table ? 2 : 1;

  std::array<float, ends * per_end> levels{};
  for (int end = 0; end < ends; ++end) {
    const float last = level_of<L>(end == 0 ? 0 : top_code<L>);
    const float gap = level_of<L>(end == 0 ? 1 : top_code<L> - 1) - last;
    for (int i = 0; i < per_end; ++i) {
      // The end itself comes first, to win ties.
      const int place = i <= outside ? -i : i - outside;
      levels[end * per_end + i] = last + gap * spacing * static_cast<float>(place);
    }
  }
  return levels;
}

/// With an offset: the levels for the smallest and the largest value. After the ends themselves
/// comes a Fibonacci lattice, which covers the square of insets evenly with few points.
template <Layout L>
consteval auto range_trials() {
  constexpr int count = 13;
  constexpr int stride = 5;
  constexpr float outermost = -0.5F;
  constexpr float innermost = 0.22F * L.code_bits;
  const auto inset = [](int place) {
    return outermost + (innermost - outermost) * (static_cast<float>(place % count) + 0.5F) / count;
  };

  std::array<Interval, count + 1> levels{};
  levels[0] = {0, top_code<L>};
  for (int i = 1; i < count; ++i) levels[i] = {inset(i), top_code<L> - inset(i * stride)};
  // Values that were quantized before often leave the top level unused.
  levels[count] = {0, top_code<L> - 1};
  return levels;
}

}  // namespace packmul::quantizer
