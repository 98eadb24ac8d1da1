#pragma once

// Reads and writes the caller's floats, whose type is known only at run time.

#include <bit>

#include "cuda/hardware.hpp"

namespace packmul::cuda {

template <class T, int Count>
struct alignas(Count * sizeof(T) < 16 ? Count * sizeof(T) : 16) Several {
  T items[Count];

  PACKMUL_DEVICE T& operator[](int index) { return items[index]; }
  PACKMUL_DEVICE const T& operator[](int index) const { return items[index]; }
};

using EightFloats = Several<float, 8>;
using FourWords = Several<std::uint32_t, 4>;

template <class T>
PACKMUL_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}

template <class T>
PACKMUL_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

PACKMUL_DEVICE int bytes_of(DType type) { return type == DType::Float32 ? 4 : 2; }

PACKMUL_DEVICE bool is_aligned(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address) % 16 == 0;
}

PACKMUL_DEVICE float widen(std::uint32_t bits, DType type) {
  return type == DType::Float16 ? widen_half(bits) : std::bit_cast<float>(bits << 16);
}

PACKMUL_DEVICE std::uint32_t pair_of(float low, float high, DType type) {
  return type == DType::Float16 ? pair_halves(low, high) : pair_bfloats(low, high);
}

PACKMUL_DEVICE float read_number(const void* numbers, std::int64_t index, DType type) {
  if (type == DType::Float32) return load<float>(static_cast<const float*>(numbers) + index);
  return widen(load<std::uint16_t>(static_cast<const std::uint16_t*>(numbers) + index), type);
}

PACKMUL_DEVICE void write_number(void* numbers, std::int64_t index, DType type, float value) {
  if (type == DType::Float32) return store(static_cast<float*>(numbers) + index, value);
  store(static_cast<std::uint16_t*>(numbers) + index,
        static_cast<std::uint16_t>(pair_of(value, 0, type)));
}

/// The address of eight values from `column` on, or null unless wide accesses reach them.
template <class Byte, class AnyMatrix>
PACKMUL_DEVICE Byte* wide_address(const AnyMatrix& matrix, std::int64_t row, int column) {
  if (matrix.column_stride != 1 || column < 0 || column + 8 > matrix.columns) return nullptr;
  Byte* address =
      static_cast<Byte*>(matrix.data) + (row * matrix.row_stride + column) * bytes_of(matrix.type);
  return is_aligned(address) ? address : nullptr;
}

/// Columns outside the matrix give `otherwise`.
PACKMUL_DEVICE EightFloats read_eight(const ConstMatrix& matrix, std::int64_t row, int column,
                                      float otherwise = 0) {
  EightFloats values;
  const auto* address = wide_address<const std::uint8_t>(matrix, row, column);
  if (address == nullptr) {
    // A loop that shifts them in stays small, and indexes no register.
    values = {};
    PACKMUL_ROLLED
    for (int at = column; at < column + 8; ++at) {
      PACKMUL_UNROLLED
      for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
      const std::int64_t index = row * matrix.row_stride + at * matrix.column_stride;
      const bool is_inside = at >= 0 && at < matrix.columns;
      values[7] = is_inside ? read_number(matrix.data, index, matrix.type) : otherwise;
    }
  } else if (matrix.type == DType::Float32) {
    values = load<EightFloats>(address);
  } else {
    const auto pairs = load<FourWords>(address);
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) values[i] = widen(pairs[i / 2] >> (i % 2 * 16), matrix.type);
  }
  return values;
}

/// Leaves out columns outside the matrix.
PACKMUL_DEVICE void write_eight(const Matrix& matrix, std::int64_t row, int column,
                                EightFloats values) {
  auto* address = wide_address<std::uint8_t>(matrix, row, column);
  if (address == nullptr) {
    PACKMUL_ROLLED
    for (int at = column; at < column + 8; ++at) {
      const std::int64_t index = row * matrix.row_stride + at * matrix.column_stride;
      if (at >= 0 && at < matrix.columns) write_number(matrix.data, index, matrix.type, values[0]);
      PACKMUL_UNROLLED
      for (int i = 0; i < 7; ++i) values[i] = values[i + 1];
    }
  } else if (matrix.type == DType::Float32) {
    store(address, values);
  } else {
    FourWords pairs;
    PACKMUL_UNROLLED
    for (int i = 0; i < 4; ++i) pairs[i] = pair_of(values[2 * i], values[2 * i + 1], matrix.type);
    store(address, pairs);
  }
}

/// By those of `columns` divisors that lie from `column` on, unless there are none.
PACKMUL_DEVICE void divide(EightFloats& values, const float* divisors, std::int64_t columns,
                           int column) {
  if (divisors == nullptr) return;
  const EightFloats some = read_eight({divisors, 1, columns}, 0, column, 1);
  PACKMUL_UNROLLED
  for (int i = 0; i < 8; ++i) values[i] /= some[i];
}

}  // namespace packmul::cuda
