#include "support/grouped_weights.hpp"

#include <algorithm>
#include <cmath>

namespace packmul::test {
namespace {

/// Some 8-bit floats from 0x7C on, of either sign, are not finite.
std::uint8_t finite_code(Format format, std::int64_t code) {
  code &= (1 << format.code_bits()) - 1;
  const bool has_specials = format.code_bits() == 8 && format.levels().size() < 256;
  return static_cast<std::uint8_t>(has_specials && (code & 0x7F) >= 0x7C ? code - 4 : code);
}

}  // namespace

GroupedValues::GroupedValues(Format format, std::int64_t rows, std::int64_t columns)
    : format(format),
      rows(rows),
      columns(columns),
      groups((columns + format.group_values() - 1) / format.group_values()),
      codes(rows * columns),
      scales(rows * groups),
      zero_points(format.groups().has_zero_points ? rows * groups : 0) {}

GroupedValues::GroupedValues(const Weight& weight)
    : GroupedValues(weight.format(), weight.rows(), weight.columns()) {
  weight.to_codes(codes, {scales.data(), rows, groups}, zero_points);
}

Weight GroupedValues::packed() const {
  return Weight::from_codes(codes, {scales.data(), rows, groups}, zero_points, format, columns);
}

GroupedValues arbitrary_groups(Random& random, Format format, std::int64_t rows,
                               std::int64_t columns) {
  GroupedValues values(format, rows, columns);
  Bytes finite(256);
  for (int code = 0; code < 256; ++code) finite[code] = finite_code(format, code);
  std::ranges::transform(random.bytes(values.codes.size()), values.codes.begin(),
                         [&](std::uint8_t code) { return finite[code]; });
  for (std::uint8_t& zero_point : values.zero_points)
    zero_point = static_cast<std::uint8_t>(random.below(1 << format.code_bits()));
  const int exponent = std::ilogb(4 * weight_size / format.levels().back());
  for (float& scale : values.scales) {
    scale = std::ldexp(1.0F, exponent - static_cast<int>(random.below(2)));
    if (format.groups().scale_type != ScaleType::E8M0)
      scale *= random.sign() * static_cast<float>(32 + random.below(32)) / 32;
  }
  return values;
}

GroupedValues extreme_groups(Format format, std::int64_t columns) {
  const Bytes codes{0x00, 0xFF, 0x7F, 0x80, 0x0F, 0x1F};
  GroupedValues values(format, 2 * std::ssize(codes), columns);
  for (std::int64_t row = 0; row < values.rows; ++row) {
    std::fill_n(&values.codes[row * columns], columns, finite_code(format, codes[row / 2]));
    std::fill_n(&values.scales[row * values.groups], values.groups, 1.0F);
    if (values.zero_points.empty() || row % 2 == 0) continue;
    std::fill_n(&values.zero_points[row * values.groups], values.groups, finite_code(format, 0xFF));
  }
  return values;
}

}  // namespace packmul::test
