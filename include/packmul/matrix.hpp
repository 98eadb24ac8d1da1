#pragma once

#include <cstdint>

namespace packmul {

enum class DType : std::uint8_t { Float32, BFloat16, Float16 };

/// The caller's numbers, to be read. Strides count elements and may be zero or negative.
struct ConstMatrix {
  const void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  DType type = DType::Float32;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
};

/// The caller's numbers, to be written. No two elements may share an address.
struct Matrix {
  void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  DType type = DType::Float32;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
};

struct ConstVector {
  const void* data = nullptr;
  std::int64_t size = 0;
  DType type = DType::Float32;
  std::int64_t stride = 1;
};

}  // namespace packmul
