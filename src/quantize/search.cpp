#include "quantize/search.hpp"

#include "quantize/numbers.hpp"

namespace packmul::quantizer {

bool fit_search(const Layout& layout, const float* values, Block& block) {
  const int groups = layout.block / layout.group;
  const int top_code = (1 << layout.code_bits) - 1;
  const auto level = [&](int code) {
    return static_cast<float>(layout.has_table ? layout.table.data()[code]
                                               : code - layout.code_zero);
  };
  float scales[max_groups]{};
  float depths[max_groups]{};
  for (int g = 0; g < groups; ++g) {
    const float* group = values + g * layout.group;
    if (layout.offset == Offset::None) {
      scales[g] = extreme_value(group, layout.group) / level(0);
    } else {
      const auto [low, high] = value_range(group, layout.group);
      depths[g] = std::max(-low, 0.0F);
      scales[g] = (high + depths[g]) / level(top_code);
    }
  }
  const auto top_sub =
      static_cast<float>(std::max((1 << layout.sub_bits) - 1 - layout.sub_zero, 1));
  block.scale = float_to_half(extreme_value(scales, groups) / top_sub);
  block.offset = float_to_half(extreme_value(depths, groups) / top_sub);
  const float scale = half_to_float(block.scale);
  const float depth = half_to_float(block.offset);
  if (!fits_half(scale) || !fits_half(depth)) return false;
  const auto nearest_sub = [&](float value, float unit) {
    return unit == 0 ? 0.0F : round_to_even(clamp(value / unit, -top_sub, top_sub));
  };
  for (int g = 0; g < groups; ++g) {
    const float sub = layout.sub_bits == 0 ? 1.0F : nearest_sub(scales[g], scale);
    const float sub_offset = nearest_sub(depths[g], depth);
    block.subs.data()[g] = static_cast<std::uint8_t>(static_cast<int>(sub) + layout.sub_zero);
    block.subs.data()[groups + g] = static_cast<std::uint8_t>(sub_offset);
    for (int i = g * layout.group; i < (g + 1) * layout.group; ++i) {
      const float target =
          scale * sub == 0 ? 0.0F : (values[i] + depth * sub_offset) / (scale * sub);
      int code = 0;
      while (code < top_code && level(code) + level(code + 1) < 2 * target) ++code;
      block.codes.data()[i] = static_cast<std::uint8_t>(code);
    }
  }
  return true;
}

}  // namespace packmul::quantizer
