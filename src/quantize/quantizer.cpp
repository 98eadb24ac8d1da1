#include "quantize/quantizer.hpp"

#include "quantize/direct.hpp"
#include "quantize/fp4.hpp"
#include "quantize/search.hpp"

namespace packmul {

bool quantize_block(const FormatSpec& spec, const float* values, Block& block) noexcept {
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
      return quantizer::fit_exponent(values, block);
    case Fit::Float8Scales:
      return quantizer::fit_float8_scales(values, block);
    case Fit::None:
      return false;
    case Fit::Search:
      break;
  }
  return quantizer::fit_search(spec, values, block);
}

}  // namespace packmul
