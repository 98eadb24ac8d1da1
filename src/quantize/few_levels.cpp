#include "quantize/few_levels.hpp"

#include <array>
#include <span>

#include "quantize/numbers.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul::quantizer {
namespace {

class FewLevels {
 public:
  FewLevels(const Layout& layout, const float* values, const float* weights)
      : layout_(layout),
        values_(values),
        weights_(weights),
        top_(static_cast<float>(level_at(layout, level_count(layout) - 1))) {}

  struct Fit {
    float step = 0;
    float gain = 0;  // how much less its error is than that of zeros
  };

  /// Rounds with `step`, and returns the best step for those codes.
  [[nodiscard]] Fit refit(float step) const {
    constexpr int lanes = 8;
    const float inverse = inverse_or_zero(step);
    std::array<float, lanes> products{};
    std::array<float, lanes> squares{};
    for (int first = 0; first < layout_.block; first += lanes) {
      for (int i = 0; i < lanes; ++i) {
        const float level = level_of(values_[first + i] * inverse);
        products[i] += weights_[first + i] * level * values_[first + i];
        squares[i] += weights_[first + i] * level * level;
      }
    }
    for (int i = 1; i < lanes; ++i) {
      products[0] += products[i];
      squares[0] += squares[i];
    }
    const float best = products[0] * inverse_or_zero(squares[0]);
    return {best, best * products[0]};
  }

  void store(float step, Block& block) const {
    block.scale = float_to_half(step);
    const float inverse = inverse_or_zero(half_to_float(block.scale));
    const auto zero = static_cast<float>(layout_.code_zero);
    const float per_level = 1.0F / static_cast<float>(layout_.level_step);
    std::transform(values_, values_ + layout_.block, block.codes.begin(), [&](float value) {
      return static_cast<std::uint8_t>((level_of(value * inverse) + zero) * per_level);
    });
  }

 private:
  [[nodiscard]] float level_of(float steps) const {
    return select(layout_.code_bits == 1, std::copysign(1.0F, steps),
                  round_to_even(clamp(steps, -1, top_)));
  }

  const Layout& layout_;
  const float* values_;
  const float* weights_;
  float top_;
};

}  // namespace

PACKMUL_WIDE_VECTORS bool fit_few_levels(const Layout& layout, const float* values,
                                         const float* weights, Block& block) {
  const float amax = amax_of(values, layout.block);
  if (!fits_half(amax)) return false;
  const FewLevels levels(layout, values, weights);
  // Four levels are lopsided, so the scale's sign matters.
  constexpr std::array shares{1.0F, 0.4F, -0.4F};
  const std::size_t count = level_count(layout) - 1;
  FewLevels::Fit best;
  for (const float share : std::span(shares).first(count)) {
    FewLevels::Fit fit = levels.refit(share * amax);
    if (share < 1) fit = levels.refit(fit.step);
    if (fit.gain > best.gain) best = fit;
  }
  levels.store(clamp(best.step, -amax, amax), block);
  return true;
}

}  // namespace packmul::quantizer
