#include "quantize/quantizer.hpp"

#include <algorithm>

#include "quantize/codebook.hpp"
#include "quantize/direct.hpp"
#include "quantize/few_levels.hpp"
#include "quantize/fp4.hpp"
#include "quantize/numbers.hpp"
#include "quantize/search.hpp"

namespace packmul {
namespace {

using Weights = std::array<float, max_block>;

/// With a largest of 1, so that sums of squares stay in range.
const float* normalized(const float* weights, int count, Weights& copy) {
  if (weights == nullptr) return nullptr;
  const float factor = 1 / quantizer::amax_of(weights, count);
  std::transform(weights, weights + count, copy.begin(), [=](float it) { return it * factor; });
  return copy.data();
}

}  // namespace

bool quantize_block(const FormatSpec& spec, const float* values, const float* weights,
                    Block& block) noexcept {
  Weights copy;
  weights = normalized(weights, spec.layout.block, copy);
  if (weights != nullptr && spec.layout.scale == Scale::Half) {
    return spec.layout.group > 32 ? quantizer::fit_few_levels(spec.layout, values, weights, block)
                                  : quantizer::fit_search(spec, values, weights, block);
  }
  switch (spec.fit) {
    case Fit::Extreme:
      return quantizer::fit_extreme(spec.layout, values, block);
    case Fit::Magnitude:
      return quantizer::fit_magnitude(spec.layout, values, block);
    case Fit::Range:
      return quantizer::fit_range(spec.layout, values, block);
    case Fit::Signs:
      return quantizer::fit_signs(spec.layout, values, block);
    case Fit::Exponent:
      return quantizer::fit_exponent(values, weights, block);
    case Fit::Float8Scales:
      return quantizer::fit_float8_scales(values, weights, block);
    case Fit::Search:
      break;
  }
  return quantizer::fit_search(spec, values, nullptr, block);
}

bool quantize_block(const FormatSpec& spec, const float* values, const float* weights,
                    CodebookBlock& block) noexcept {
  Weights copy;
  return quantizer::fit_codebook(spec, values, normalized(weights, spec.layout.block, copy), block);
}

}  // namespace packmul
