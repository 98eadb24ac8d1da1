#pragma once

// Between the caller's numbers and the float32 that operators take.

#include <algorithm>
#include <array>

#include "kernels/interface.hpp"
#include "kernels/operators/interface.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/scratch.hpp"

namespace packmul {

/// The vector itself if it is dense float32, and else a copy in the scratch.
inline const float* as_floats(const BackendKernels& kernels, const ConstVector& vector,
                              Scratch& scratch) {
  if (vector.type == DType::Float32 && vector.stride == 1)
    return static_cast<const float*>(vector.data);
  auto* copy = scratch.take<float>(vector.size);
  kernels.widen(vector, copy);
  return copy;
}

/// One head of some rows where it lies, or else a padded copy in the scratch.
inline HeadRows read_head(const BackendKernels& kernels, const ConstMatrix& rows, std::int64_t head,
                          int size, Scratch& scratch) {
  if (rows.type == DType::Float32 && rows.column_stride == 1 && size % step_columns == 0)
    return {static_cast<const float*>(rows.data) + head * size, rows.row_stride};
  const std::int64_t padded = round_up(size, step_columns);
  auto* copy = scratch.take<float>(rows.rows * padded);
  for (std::int64_t row = 0; row < rows.rows; ++row) {
    kernels.widen(part_of_row(rows, row, head * size, size), copy + row * padded);
    std::fill_n(copy + row * padded + size, padded - size, 0.0F);
  }
  return {copy, padded};
}

/// `values` must have room for a line after them.
inline void write_head(const BackendKernels& kernels, const float* values, float gain, int size,
                       const Matrix& to, std::int64_t row, std::int64_t head) {
  static constexpr std::array<float, max_head_size + tile_rows> no_bias{};
  kernels.finish(values, gain, no_bias.data(),
                 {address_of(to, row, head * size), size, to.type, to.column_stride});
}

}  // namespace packmul
