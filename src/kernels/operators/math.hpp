#pragma once

// Exponentials, and the functions that follow from them.

#include <numbers>

#include "kernels/simd/line.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr float log2_e = std::numbers::log2e_v<float>;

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
  const F32 bounded = larger(splat(-127.0F), x);
  const F32 shifted = bounded + shifter;
  return exp2_series<Degree>(bounded - (shifted - shifter)) * as<F32>(as<U32>(shifted) << 23);
}

PACKMUL_INLINE F32 sigmoid(F32 x) {
  return 1 / (1 + power_of_two(smaller(splat(128.0F), x * -log2_e)));
}

PACKMUL_INLINE F32 hyperbolic_tangent(F32 x) { return 2 * sigmoid(x + x) - 1; }

/// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
PACKMUL_INLINE F32 normal_probability(F32 x) {
  const F32 z = magnitude(x) * 0.70710678119F;
  const F32 t = 1 / multiply_add(z, splat(0.3275911F), splat(1.0F));
  F32 series = splat(1.061405429F);
  constexpr float coefficients[]{-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F};
  PACKMUL_UNROLL
  for (const float coefficient : coefficients) series = multiply_add(series, t, splat(coefficient));
  const F32 tail = 0.5F * series * t * power_of_two(z * z * -log2_e);
  return x < 0 ? tail : 1 - tail;
}

}  // namespace packmul::PACKMUL_ISA
