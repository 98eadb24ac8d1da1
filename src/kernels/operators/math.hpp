#pragma once

// Exponentials, and the functions that follow from them.

#include <numbers>

#include "kernels/simd/line.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr float log2_e = std::numbers::log2e_v<float>;

/// With a constant that it knows, GCC takes two instructions for a minimum or a maximum.
PACKMUL_INLINE F32 opaque(float value) {
  __asm__("" : "+r"(value));
  return splat(value);
}

/// Of the series of 2^x.
consteval float exp2_coefficient(int power) {
  double coefficient = 1;
  for (int i = 1; i <= power; ++i) coefficient *= std::numbers::ln2 / i;
  return static_cast<float>(coefficient);
}

template <int Degree, int Power = 0>
PACKMUL_INLINE F32 exp2_series(F32 x) {
  constexpr float coefficient = exp2_coefficient(Power);
  if constexpr (Power == Degree) {
    return splat(coefficient);
  } else {
    return multiply_add(exp2_series<Degree, Power + 1>(x), x, splat(coefficient));
  }
}

/// 2^x for x up to 128: exactly 1 at 0, and exactly 0 from -127 down. Degree 6 is as precise as
/// float32, and degree 3 more so than bfloat16.
template <int Degree = 6>
PACKMUL_INLINE F32 power_of_two(F32 x) {
  // Adding this rounds to a whole number, and leaves the result's exponent in the lowest bits.
  constexpr float shifter = 0x1.8p23F + 127;
  const F32 bounded = larger(opaque(-127.0F), x);
  const F32 shifted = bounded + shifter;
  return exp2_series<Degree>(bounded - (shifted - shifter)) * as<F32>(as<U32>(shifted) << 23);
}

PACKMUL_INLINE F32 sigmoid(F32 x) {
  return 1 / (1 + power_of_two(smaller(opaque(128.0F), x * -log2_e)));
}

PACKMUL_INLINE F32 hyperbolic_tangent(F32 x) { return 2 * sigmoid(x + x) - 1; }

/// The normal distribution's upper tail, for x from 0 to 12. The polynomial is a minimax fit of its
/// logarithm, with which GELU is within 2e-7.
PACKMUL_INLINE F32 normal_tail(F32 x) {
  F32 logarithm = splat(2.97753195e-5F);
  constexpr float coefficients[]{-7.34758098e-4F, 7.95083307e-3F, -5.31870797e-2F,
                                 -0.458955407F,   -1.15113699F,   -1};
  PACKMUL_UNROLL
  for (const float it : coefficients) logarithm = multiply_add(logarithm, x, splat(it));
  return power_of_two(logarithm);
}

}  // namespace packmul::PACKMUL_ISA
