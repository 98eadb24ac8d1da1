#pragma once

// The elements of MX and FP8. Weights, training, the GPU and Python all take their facts from here.

#include <limits>

#include "formats/layout.hpp"
#include "packmul/operand.hpp"

namespace packmul {

/// A sign, an exponent and a mantissa, with subnormals.
struct SmallFloat {
  int bits;
  int mantissa_bits;
  int bias;
  int largest_code;  // of the finite magnitudes
};

/// By CodeType. MXINT8 is spaced as a float of one binade, though it is in two's complement.
inline constexpr SmallFloat small_floats[]{{8, 3, 7, 0x7E}, {8, 2, 15, 0x7B}, {6, 3, 1, 0x1F},
                                           {6, 2, 3, 0x1F}, {4, 1, 1, 0x07},  {8, 6, 1, 0x7F}};

constexpr CodeType code_type_of(const Layout& layout) {
  if (!holds_small_floats(layout)) return CodeType::Int8;
  if (layout.element == Element::E4M3)
    return layout.code_bits == 8 ? CodeType::E4M3 : CodeType::E2M3;
  return layout.code_bits == 8 ? CodeType::E5M2 : CodeType::E3M2;
}

constexpr SmallFloat small_float_of(const Layout& layout) {
  return small_floats[static_cast<int>(code_type_of(layout))];
}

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

/// What follows from a SmallFloat.
struct CodeFacts {
  int bits;
  int mantissa_bits;
  int least_exponent;  // of the smallest normal number
  int top_exponent;
  float largest;
  /// What makes every value a whole number within a signed byte, or 0 if nothing does.
  float to_integers;

  consteval CodeFacts(SmallFloat type)
      : bits(type.bits),
        mantissa_bits(type.mantissa_bits),
        least_exponent(1 - type.bias),
        top_exponent((type.largest_code >> type.mantissa_bits) - type.bias),
        largest(small_float_value(type, type.largest_code)),
        to_integers(1 / small_float_value(type, 1)) {
    if (largest * to_integers > 127) to_integers = 0;
  }
};

inline constexpr CodeFacts code_facts[]{small_floats[0], small_floats[1], small_floats[2],
                                        small_floats[3], small_floats[4], small_floats[5]};

}  // namespace packmul
