#pragma once

// Tensors as Python hands them over: the fields of a Matrix or of a ConstVector, in order.

#include <cstdint>
#include <optional>
#include <tuple>

#include "packmul/error.hpp"
#include "packmul/matrix.hpp"

namespace packmul::python {

using MatrixFields =
    std::tuple<std::uintptr_t, std::int64_t, std::int64_t, DType, std::int64_t, std::int64_t>;
using VectorFields = std::tuple<std::uintptr_t, std::int64_t, DType, std::int64_t>;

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

}  // namespace packmul::python
