#include "formats/elements.hpp"

#include <bit>
#include <cmath>

#include "formats/half.hpp"
#include "formats/levels.hpp"
#include "formats/table.hpp"

namespace packmul {
namespace {

float code_value(const FormatSpec& spec, int code) {
  switch (spec.layout.element) {
    case Element::Integers:
      if (spec.groups.has_zero_points) return static_cast<float>(code);
      return static_cast<float>(static_cast<std::int8_t>(code)) * mxint8_unit;
    case Element::Nf4:
      return nf4_table.levels[code % 16];
    case Element::BnbFp4:
      return bnb_fp4_table.levels[code % 16];
    default:
      return small_float_value(small_float_of(spec.layout), code);
  }
}

}  // namespace

const CodeValues& code_values(Format format) {
  static const auto tables = [] {
    std::array<CodeValues, format_count> all{};
    for (std::size_t index = 0; index < format_count; ++index) {
      for (int code = 0; code < 256; ++code)
        all[index][code] = code_value(format_specs[index], code);
    }
    return all;
  }();
  return tables[format.index()];
}

int scale_bytes(ScaleType type) {
  if (type == ScaleType::E8M0) return 1;
  return type == ScaleType::Float32 ? 4 : 2;
}

float scale_from_bits(ScaleType type, std::uint32_t bits) {
  switch (type) {
    case ScaleType::Float16:
      return half_to_float(static_cast<std::uint16_t>(bits));
    case ScaleType::BFloat16:
      return bfloat_to_float(static_cast<std::uint16_t>(bits));
    case ScaleType::E8M0:
      if (bits == 255) return NAN;
      return bits == 0 ? 0x1p-127F : std::bit_cast<float>(bits << 23);
    default:
      return std::bit_cast<float>(bits);
  }
}

std::uint32_t scale_to_bits(ScaleType type, float scale) {
  switch (type) {
    case ScaleType::Float16:
      return float_to_half(scale);
    case ScaleType::BFloat16:
      return float_to_bfloat(scale);
    case ScaleType::E8M0:
      return std::bit_cast<std::uint32_t>(scale) >> 23 & 255;
    default:
      return std::bit_cast<std::uint32_t>(scale);
  }
}

}  // namespace packmul
