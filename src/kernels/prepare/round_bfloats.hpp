#pragma once

// Stochastic rounding to bfloat16. Rounding to nearest gives a periodic row periodic errors, which
// a weight may add up in full.

#include "kernels/energies.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE F32 rounded_at_random(F32 values, std::int64_t first) {
  const U32 chance = random_bits(lane_indices() + static_cast<std::uint32_t>(first)) >> 16;
  return as<F32>((as<U32>(values) + chance) & 0xFFFF0000U);
}

inline void round_at_random(float* values, std::int64_t count, std::int64_t first) {
  for (std::int64_t i = 0; i < count; i += lanes)
    write(values + i, rounded_at_random(read<F32>(values + i), first + i));
}

inline BfloatNoise round_row_at_random(float* values, InputNorms norms, std::int64_t steps) {
  F32 rest{};
  F32 dominant{};
  F32 weighed{};
  F32 input{};
  F32 sizes{};
  for (std::int64_t column = 0; column < steps * step_columns; column += lanes) {
    const auto exact = read<F32>(values + column);
    const auto pairs = read<U32>(norms + column);
    const F32 rounded = rounded_at_random(exact, column);
    write(values + column, rounded);
    const F32 error = rounded - exact;
    const F32 its_rest = error * rest_of(pairs);
    rest = multiply_add(its_rest, its_rest, rest);
    dominant = multiply_add(error, dominant_of(pairs), dominant);
    weighed = add_weighed_square(weighed, exact, pairs);
    input = multiply_add(exact, exact, input);
    sizes += magnitude(exact);
  }
  return {sum_of(rest), squared(sum_of(dominant)), sum_of(weighed), sum_of(input),
          sum_of(sizes) == 0};
}

}  // namespace packmul::PACKMUL_ISA
