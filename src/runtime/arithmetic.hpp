#pragma once

#include <cstdint>
#include <type_traits>

#include "packmul/matrix.hpp"

namespace packmul {

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit;
}

constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return divide_up(value, unit) * unit;
}

constexpr double squared(double value) { return value * value; }

constexpr std::int64_t size_of(DType type) { return type == DType::Float32 ? 4 : 2; }

/// `count` elements of a row, from `column` on.
inline ConstVector part_of_row(const ConstMatrix& matrix, std::int64_t row, std::int64_t column,
                               std::int64_t count) {
  const std::int64_t element = row * matrix.row_stride + column * matrix.column_stride;
  return {static_cast<const std::uint8_t*>(matrix.data) + element * size_of(matrix.type), count,
          matrix.type, matrix.column_stride};
}

inline ConstVector part_of(const ConstVector& vector, std::int64_t first, std::int64_t count) {
  return part_of_row({vector.data, 1, vector.size, vector.type, 0, vector.stride}, 0, first, count);
}

template <class AnyMatrix>
AnyMatrix transposed(const AnyMatrix& matrix) {
  return {matrix.data, matrix.columns,       matrix.rows,
          matrix.type, matrix.column_stride, matrix.row_stride};
}

/// `count` rows of a Matrix or ConstMatrix, from `first` on.
template <class AnyMatrix>
AnyMatrix rows_of(AnyMatrix matrix, std::int64_t first, std::int64_t count) {
  using Byte = std::conditional_t<std::is_same_v<AnyMatrix, Matrix>, char, const char>;
  // An empty matrix may have no address.
  if (count > 0 && matrix.columns > 0) {
    matrix.data =
        static_cast<Byte*>(matrix.data) + first * matrix.row_stride * size_of(matrix.type);
  }
  matrix.rows = count;
  return matrix;
}

template <class AnyMatrix>
AnyMatrix columns_of(const AnyMatrix& matrix, std::int64_t first, std::int64_t count) {
  return transposed(rows_of(transposed(matrix), first, count));
}

inline ConstMatrix as_input(const Matrix& matrix) {
  return {matrix.data, matrix.rows,       matrix.columns,
          matrix.type, matrix.row_stride, matrix.column_stride};
}

inline void* address_of(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  const std::int64_t element = row * matrix.row_stride + column * matrix.column_stride;
  return static_cast<std::uint8_t*>(matrix.data) + element * size_of(matrix.type);
}

}  // namespace packmul
