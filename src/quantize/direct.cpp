#include "quantize/direct.hpp"

#include "formats/table.hpp"
#include "quantize/numbers.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul::quantizer {
namespace {

/// Of the formats that fit an extreme or a range. As a constant, it unrolls their loops.
constexpr int short_block = 32;
static_assert(std::ranges::all_of(format_specs, [](const FormatSpec& spec) {
  return (spec.fit != Fit::Extreme && spec.fit != Fit::Range) || spec.layout.block == short_block;
}));

int round_half_away(float value) {
  const int whole = static_cast<int>(value);
  return whole + static_cast<int>(2.0F * (value - static_cast<float>(whole)));
}

/// Stores `trunc((value - origin) / scale + bias)` for each value, capped at the highest code.
void store_truncated(const Layout& layout, const float* __restrict values, float origin,
                     float scale, float bias, Block& block) {
  const float inverse = inverse_or_zero(scale);
  const auto highest = static_cast<float>(layout.top_code());
  std::transform(values, values + short_block, block.codes.begin(), [=](float value) {
    return static_cast<std::uint8_t>(std::min((value - origin) * inverse + bias, highest));
  });
}

}  // namespace

PACKMUL_WIDE_VECTORS bool fit_extreme(const Layout& layout, const float* values, Block& block) {
  const auto zero = static_cast<float>(layout.code_zero);
  const float scale = extreme_value(values, short_block) / -zero;
  if (!fits_half(scale)) return false;
  block.scale = float_to_half(scale);
  block.offset = 0;
  store_truncated(layout, values, 0.0F, scale, zero + 0.5F, block);
  return true;
}

bool fit_magnitude(const Layout& layout, const float* values, Block& block) {
  const int zero = layout.code_zero;
  const auto highest_level = static_cast<float>(std::min(zero, layout.top_code() - zero));
  const float scale = amax_of(values, layout.block) / highest_level;
  if (!fits_half(scale)) return false;
  block.scale = float_to_half(scale);
  block.offset = 0;
  const float inverse = inverse_or_zero(scale);
  std::transform(values, values + layout.block, block.codes.begin(), [=](float value) {
    return static_cast<std::uint8_t>(round_half_away(value * inverse) + zero);
  });
  return true;
}

PACKMUL_WIDE_VECTORS bool fit_range(const Layout& layout, const float* values, Block& block) {
  const auto [low, high] = value_range(values, short_block);
  const float scale = (high - low) / static_cast<float>(layout.top_code());
  if (!fits_half(scale) || !fits_half(low)) return false;
  block.scale = float_to_half(scale);
  block.offset = float_to_half(low);
  store_truncated(layout, values, low, scale, 0.5F, block);
  return true;
}

bool fit_signs(const Layout& layout, const float* values, Block& block) {
  float sum = 0;
  for (int i = 0; i < layout.block; ++i) sum += std::abs(values[i]);
  const float scale = sum / static_cast<float>(layout.block);
  if (!fits_half(scale)) return false;
  block.scale = float_to_half(scale);
  std::transform(values, values + layout.block, block.codes.begin(),
                 [](float value) { return value >= 0 ? 1 : 0; });
  return true;
}

}  // namespace packmul::quantizer
