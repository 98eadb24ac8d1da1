#pragma once

// Sums of squares of activations, outputs and weights, from which the driver judges its rounding.

#include "kernels/convert.hpp"
#include "kernels/product_transposed.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE float squared(float value) { return value * value; }

PACKMUL_INLINE float sum_of(F32 vector) {
  Floats line{};
  line.part[0] = vector;
  return sum_of_lanes(line);
}

PACKMUL_INLINE Floats add_two_squares(const Floats& sums, const Floats& a, const Floats& b) {
  return sums + each<multiply_add>(a, a, b * b);
}

/// Of `InputNorms`. The other half, below the rest's last bit, does no harm.
PACKMUL_INLINE F32 rest_of(U32 norms) { return as<F32>(norms); }
PACKMUL_INLINE F32 dominant_of(U32 norms) { return as<F32>(norms << 16); }

PACKMUL_INLINE F32 bfloat_error(F32 values) {
  return values - as<F32>(round_to_high_halves(as<U32>(values)) & 0xFFFF0000U);
}

inline RowEnergy weigh_row(const float* values, InputNorms norms, std::int64_t steps) {
  Floats input{};
  Floats rest{};
  Floats dominant{};
  Floats errors{};
  Floats sizes{};
  for (std::int64_t column = 0; column < steps * step_columns; column += step_columns) {
    const Floats a = read_line<F32>(values + column);
    const Floats b = read_line<F32>(values + column + tile_rows);
    const Words a_norms = read_line<U32>(norms + column);
    const Words b_norms = read_line<U32>(norms + column + tile_rows);
    const Floats a_along = each<dominant_of>(a_norms);
    const Floats b_along = each<dominant_of>(b_norms);
    input = add_two_squares(input, a, b);
    rest = add_two_squares(rest, a * each<rest_of>(a_norms), b * each<rest_of>(b_norms));
    dominant = add_two_squares(dominant, a * a_along, b * b_along);
    errors = errors + (each<bfloat_error>(a) * a_along + each<bfloat_error>(b) * b_along);
    sizes = sizes + (each<magnitude>(a) + each<magnitude>(b));
  }
  return {sum_of_lanes(input), sum_of_lanes(rest), sum_of_lanes(dominant),
          squared(sum_of_lanes(errors)), sum_of_lanes(sizes) == 0};
}

/// Up to a span of a vector from `first` on, in float32 and padded with zeros to whole steps.
PACKMUL_INLINE const float* floats_at(const ConstVector& vector, std::int64_t first, int count,
                                      float* copy) {
  const std::int64_t size = vector.type == DType::Float32 ? 4 : 2;
  const void* start = static_cast<const std::uint8_t*>(vector.data) + first * vector.stride * size;
  if (size == 4 && vector.stride == 1 && count % step_columns == 0)
    return static_cast<const float*>(start);
  for (int i = whole_steps(count) - step_columns; i < whole_steps(count); i += lanes)
    write(copy + i, F32{});
  widen({start, count, vector.type, vector.stride}, copy);
  return copy;
}

inline float output_energy(const ConstVector& outputs, const ConstVector* bias, float gain,
                           float enough) {
  alignas(line_bytes) float copies[2][span_columns];
  Floats whole{};
  Floats product{};
  float energy = 0;
  for (std::int64_t first = 0; first < outputs.size && energy < enough; first += span_columns) {
    const auto count = static_cast<int>(smaller<std::int64_t>(span_columns, outputs.size - first));
    const float* values = floats_at(outputs, first, count, copies[0]);
    const float* added = bias == nullptr ? nullptr : floats_at(*bias, first, count, copies[1]);
    for (int i = 0; i < count; i += step_columns) {
      const Floats a = read_line<F32>(values + i);
      const Floats b = read_line<F32>(values + i + tile_rows);
      whole = add_two_squares(whole, a * gain, b * gain);
      if (added == nullptr) continue;
      product = add_two_squares(product, (a - read_line<F32>(added + i)) * gain,
                                (b - read_line<F32>(added + i + tile_rows)) * gain);
    }
    energy = sum_of_lanes(whole);
    if (added != nullptr) energy = smaller(sum_of_lanes(product), energy);
  }
  return energy;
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
