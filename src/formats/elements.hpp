#pragma once

// The codes and scales of grouped formats as numbers, in plain C++.

#include <array>
#include <cstdint>
#include <limits>

#include "formats/levels.hpp"
#include "packmul/format.hpp"

namespace packmul {

constexpr float small_float_value(SmallFloat type, int code) {
  using Limits = std::numeric_limits<float>;
  const int sign = 1 << (type.bits - 1);
  const int magnitude = code & (sign - 1);
  const int one = 1 << type.mantissa_bits;
  const int exponent = magnitude < one ? 1 : magnitude / one;
  const std::int64_t digits = magnitude < one ? magnitude : one + magnitude % one;
  float value = static_cast<float>(digits << exponent) / static_cast<float>(one << type.bias);
  if (magnitude > type.largest_code)
    value = magnitude % one == 0 ? Limits::infinity() : Limits::quiet_NaN();
  return (code & sign) != 0 ? -value : value;
}

using CodeValues = std::array<float, 256>;

/// What each code stands for, before its zero point and scale.
const CodeValues& code_values(Format format);

int scale_bytes(ScaleType type);
float scale_from_bits(ScaleType type, std::uint32_t bits);
/// The nearest, or for E8M0 the power of two below.
std::uint32_t scale_to_bits(ScaleType type, float scale);

}  // namespace packmul
