#pragma once

// The passes over a whole vocabulary that top-p takes.

#include "kernels/operators/rows.hpp"

namespace packmul::PACKMUL_ISA {

inline void exponentiate(const float* x, float divisor, float peak, float* y, std::int64_t size) {
  for_vectors(size, [=](auto at) PACKMUL_INLINE_LAMBDA {
    at.store(y, power_of_two((at(x) / divisor - peak) * log2_e));
  });
}

inline double sum_below(const float* x, std::int64_t size, float limit) {
  // A long sum in float32 would lose the many small values.
  constexpr std::int64_t run = 32 * lanes;
  double total = 0;
  for (std::int64_t first = 0; first < size; first += run) {
    Floats sums{};
    for_vectors(smaller(run, size - first), [&](auto at) PACKMUL_INLINE_LAMBDA {
      const F32 values = at(x + first);
      sums.part[0] += values < limit ? values : F32{};
    });
    total += sum_of_lanes(sums);
  }
  return total;
}

}  // namespace packmul::PACKMUL_ISA
