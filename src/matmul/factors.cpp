#include "matmul/factors.hpp"

#include <algorithm>

#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

using Method = Factors::Method;

Method choose_method(const Call& call, Arithmetic arithmetic, std::int64_t block_rows) {
  if (block_rows <= most_dot_rows) return Method::Dots;
  // Nothing checks the result of such a pass.
  if (call.options.precision == Precision::Exact || arithmetic == Arithmetic::Float32)
    return Method::Floats;
  if (call.kernels.prepare_bfloats != nullptr) return Method::BFloats;
  const bool has_shorts = call.kernels.round_to_shorts != nullptr;
  // For fewer rows, rounding the factors to int16 costs more than it saves.
  return has_shorts && block_rows >= many_rows ? Method::Shorts : Method::Floats;
}

const PanelKernels& kernels_for(const Call& call, Method method) {
  if (method == Method::Shorts) return call.kernels.short_panels;
  return method == Method::BFloats ? call.kernels.bfloat_panels : call.kernels.float_panels;
}

/// A tile whose columns are the rows of `stored`, as in a transposed product.
void read_by_columns(const BackendKernels& kernels, const ConstMatrix& stored,
                     std::int64_t first_row, std::int64_t first_column, int columns,
                     TileValues& tile) {
  TileValues lines;
  for (int i = 0; i < columns; ++i) {
    kernels.widen(part_of_row(stored, first_column + i, first_row, tile_rows),
                  &lines[i * tile_rows]);
  }
  for (int row = 0; row < tile_rows; ++row) {
    for (int i = 0; i < columns; ++i) tile[row * columns + i] = lines[i * tile_rows + row];
  }
}

}  // namespace

Factors::Factors(const Call& call, Arithmetic arithmetic, std::int64_t block_rows)
    : down(call.transposed ? transposed(call.low_rank->up) : call.low_rank->down),
      up(call.transposed ? transposed(call.low_rank->down) : call.low_rank->up),
      method(choose_method(call, arithmetic, block_rows)),
      kernels(kernels_for(call, method)),
      value_bytes(method == Method::BFloats || method == Method::Shorts ? 2 : 4),
      rank(round_up(down.rows, line_bytes / value_bytes)) {}

DenseTile tile_of(const BackendKernels& kernels, const ConstMatrix& matrix, std::int64_t first_row,
                  std::int64_t first_column, int columns, TileValues& copy) {
  const std::int64_t begin = std::max<std::int64_t>(first_column, 0);
  const std::int64_t count = std::min(first_column + columns, matrix.columns) - begin;
  const bool is_inside = count == columns && first_row >= 0 && first_row + tile_rows <= matrix.rows;
  if (is_inside && matrix.type == DType::Float32 && matrix.column_stride == 1) {
    const void* values = part_of_row(matrix, first_row, begin, count).data;
    return {static_cast<const float*>(values), matrix.row_stride, columns};
  }
  if (!is_inside) {
    std::fill_n(copy.data(), tile_rows * columns, 0.0F);
  } else if (matrix.row_stride == 1 && matrix.column_stride != 1) {
    read_by_columns(kernels, transposed(matrix), first_row, begin, columns, copy);
    return {copy.data(), columns, columns};
  }
  const std::int64_t end_row = count > 0 ? std::min(first_row + tile_rows, matrix.rows) : 0;
  for (std::int64_t row = std::max<std::int64_t>(first_row, 0); row < end_row; ++row) {
    kernels.widen(part_of_row(matrix, row, begin, count),
                  copy.data() + (row - first_row) * columns + (begin - first_column));
  }
  return {copy.data(), columns, columns};
}

}  // namespace packmul
