#include "tiles/values.hpp"

#include <algorithm>
#include <cmath>

#include "formats/half.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul {
namespace {

template <class T, class Convert>
void gather(ConstVector from, float* to, Convert convert) {
  const auto* first = static_cast<const T*>(from.data);
  if (from.stride == 1) {
    std::transform(first, first + from.size, to, convert);
    return;
  }
  for (std::int64_t i = 0; i < from.size; ++i) to[i] = convert(first[i * from.stride]);
}

}  // namespace

PACKMUL_WIDE_VECTORS void read_values(ConstVector from, float* to) {
  switch (from.type) {
    case DType::Float32:
      return gather<float>(from, to, [](float value) { return value; });
    case DType::BFloat16:
      return gather<std::uint16_t>(from, to, [](auto bits) { return bfloat_to_float(bits); });
    case DType::Float16:
      return gather<std::uint16_t>(from, to, [](auto bits) { return half_to_float(bits); });
  }
}

void write_values(std::span<const float> from, const Matrix& to, std::int64_t row,
                  std::int64_t column) {
  const auto scatter = [&, stride = to.column_stride](auto convert) {
    auto* first = static_cast<decltype(convert(0.0F))*>(address_of(to, row, column));
    for (std::int64_t i = 0; i < std::ssize(from); ++i) first[i * stride] = convert(from[i]);
  };
  switch (to.type) {
    case DType::Float32:
      return scatter([](float value) { return value; });
    case DType::BFloat16:
      return scatter([](float value) { return float_to_bfloat(value); });
    case DType::Float16:
      return scatter([](float value) { return float_to_half(value); });
  }
}

PACKMUL_WIDE_VECTORS bool all_finite(std::span<const float> values) {
  int others = 0;
  for (const float value : values) others += std::isfinite(value) ? 0 : 1;
  return others == 0;
}

void fail_to_quantize(std::span<const float> values, Format format, std::int64_t row,
                      std::int64_t column) {
  const auto worst = std::ranges::max_element(
      values, {}, [](float value) { return std::isnan(value) ? INFINITY : std::abs(value); });
  column += worst - values.begin();
  if (!std::isfinite(*worst)) {
    fail("quantize: the weight holds ", std::isnan(*worst) ? "NaN" : "Inf", " at row ", row,
         ", column ", column, ".");
  }
  fail("quantize: the value ", *worst, " at row ", row, ", column ", column, " is too large for ",
       format.name(), ".");
}

}  // namespace packmul
