#pragma once

// Tensors as Python hands them over: the fields of a Matrix, ConstVector or Operand, in order.

#include <cstdint>
#include <optional>
#include <tuple>

#include "packmul/error.hpp"
#include "packmul/matrix.hpp"
#include "packmul/operand.hpp"

namespace packmul::python {

using MatrixFields =
    std::tuple<std::uintptr_t, std::int64_t, std::int64_t, DType, std::int64_t, std::int64_t>;
using VectorFields = std::tuple<std::uintptr_t, std::int64_t, DType, std::int64_t>;
using OperandFields = std::tuple<std::uintptr_t, std::uintptr_t, std::int64_t, std::int64_t,
                                 std::int64_t, std::int64_t, CodeType, BlockScale, float>;

inline void* to_pointer(std::uintptr_t address, bool is_empty) {
  if (address == 0 && !is_empty) throw Error("a tensor has no memory behind it.");
  return reinterpret_cast<void*>(address);
}

template <class AnyMatrix>
AnyMatrix to_matrix(const MatrixFields& fields) {
  const auto [address, rows, columns, type, row_stride, column_stride] = fields;
  void* data = to_pointer(address, rows == 0 || columns == 0);
  return {data, rows, columns, type, row_stride, column_stride};
}

inline ConstVector to_vector(const VectorFields& fields) {
  const auto [address, size, type, stride] = fields;
  return {to_pointer(address, size == 0), size, type, stride};
}

inline std::optional<ConstVector> to_vector(const std::optional<VectorFields>& fields) {
  return fields ? std::optional(to_vector(*fields)) : std::nullopt;
}

inline Operand to_operand(const OperandFields& fields) {
  const auto [codes, scales, rows, columns, height, width, code_type, scale_type, scale] = fields;
  const bool is_empty = rows == 0 || columns == 0;
  return {.codes = static_cast<std::uint8_t*>(to_pointer(codes, is_empty)),
          .scales = to_pointer(scales, is_empty),
          .rows = rows,
          .columns = columns,
          .block_rows = height,
          .block_columns = width,
          .code_type = code_type,
          .scale_type = scale_type,
          .tensor_scale = scale};
}

}  // namespace packmul::python
