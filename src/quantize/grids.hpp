#pragma once

// A block's scales as grids, `origin + step * level`, and other values rounded onto them.

#include "formats/block_codec.hpp"
#include "quantize/numbers.hpp"

namespace packmul {

template <Layout L>
void round_to_grids(const float* values, Block& block) {
  using namespace quantizer;
  [[maybe_unused]] static constexpr Layout layout = L;
  for (int group = 0; group < L.block / L.group; ++group) {
    const Grid grid = grid_of<L>(block, group);
    const float inverse = inverse_or_zero(grid.step);
    for (int i = group * L.group; i < (group + 1) * L.group; ++i) {
      const float level = (values[i] - grid.origin) * inverse;
      int code = 0;
      if constexpr (L.has_table) {
        const auto miss = [=](int it) {
          return std::abs(level - static_cast<float>(level_at(layout, it)));
        };
        for (int other = 1; other < level_count(L); ++other)
          code = miss(other) < miss(code) ? other : code;
      } else {
        const float place = (level + L.code_zero) / L.level_step;
        code = static_cast<int>(round_to_even(clamp(place, 0, level_count(L) - 1)));
      }
      block.codes[i] = static_cast<std::uint8_t>(code);
    }
  }
}

}  // namespace packmul
