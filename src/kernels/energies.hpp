#pragma once

// Sums of squares of activations and weights, from which the driver judges its rounding.

#include "kernels/convert.hpp"
#include "kernels/floats/gemm_transposed.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE float squared(float value) { return value * value; }

PACKMUL_INLINE float sum_of(F32 vector) {
  Floats line{};
  line.part[0] = vector;
  return sum_of_lanes(line);
}

/// Of `InputNorms`. The other half, below the rest's last bit, does no harm.
PACKMUL_INLINE F32 rest_of(U32 norms) { return as<F32>(norms); }
PACKMUL_INLINE F32 dominant_of(U32 norms) { return as<F32>(norms << 16); }

PACKMUL_INLINE F32 add_weighed_square(F32 sums, F32 values, U32 norms) {
  const F32 rest = values * rest_of(norms);
  const F32 dominant = values * dominant_of(norms);
  return sums + multiply_add(rest, rest, dominant * dominant);
}

inline void add_squares(const TransposedTask& task, float* of_rows, float* of_columns) {
  Slab slab;
  for (std::int64_t first = 0; first < task.end_row; first += slab_rows) {
    for (int step = 0; step < task.steps; ++step) {
      slab.decode(task, first, step);
      for (int half = 0; half < 2; ++half) {
        const DenseTile columns = slab.half(half);
        Floats by_column[tile_rows] = {};
        for (int row = 0; row < columns.columns; row += tile_rows) {
          Floats by_row{};
          PACKMUL_UNROLL
          for (int i = 0; i < tile_rows; ++i) {
            const Floats weights = read_line<F32>(columns.values + i * columns.row_stride + row);
            by_column[i] = by_column[i] + weights * weights;
            by_row = by_row + weights * weights;
          }
          add_line(of_rows + first + row, by_row);
        }
        float* sums = of_columns + step * step_columns + half * tile_rows;
        for (int i = 0; i < tile_rows; ++i) sums[i] += sum_of_lanes(by_column[i]);
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
