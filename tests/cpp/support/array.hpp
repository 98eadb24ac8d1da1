#pragma once

#include <array>
#include <cstdint>
#include <packmul/packmul.hpp>
#include <string_view>
#include <vector>

namespace packmul::test {

inline constexpr std::array all_types{DType::Float32, DType::BFloat16, DType::Float16};

/// How a matrix lies in memory.
enum class Order : std::uint8_t {
  Contiguous,
  Padded,
  Transposed,
  Spaced,
  ReversedRows,
  ReversedColumns,
  RepeatedRow,
  RepeatedColumn,
};

inline constexpr std::array output_orders{Order::Contiguous,   Order::Padded,
                                          Order::Transposed,   Order::Spaced,
                                          Order::ReversedRows, Order::ReversedColumns};
inline constexpr std::array input_orders{
    Order::Contiguous,   Order::Padded,          Order::Transposed,  Order::Spaced,
    Order::ReversedRows, Order::ReversedColumns, Order::RepeatedRow, Order::RepeatedColumn};

std::string_view name_of(DType type);
std::string_view name_of(Order order);

/// The nearest number of a 16-bit type, ties to even.
std::uint16_t to_bits(float value, DType type);
float rounded(float value, DType type);

/// A matrix in exactly the memory that it spans, so that AddressSanitizer sees any overrun.
/// It starts as NaN, gaps included, so that a stray read or a missed write shows.
class Array {
 public:
  Array(std::int64_t rows, std::int64_t columns, DType type = DType::Float32,
        Order order = Order::Contiguous);

  [[nodiscard]] std::int64_t rows() const { return rows_; }
  [[nodiscard]] std::int64_t columns() const { return columns_; }
  [[nodiscard]] DType type() const { return type_; }
  [[nodiscard]] Order order() const { return order_; }

  [[nodiscard]] float get(std::int64_t row, std::int64_t column) const;
  void set(std::int64_t row, std::int64_t column, float value);
  /// The elements, row by row.
  [[nodiscard]] std::vector<float> values() const;

  [[nodiscard]] ConstMatrix input() const;
  [[nodiscard]] ConstVector first_row() const;
  [[nodiscard]] Matrix output();

  [[nodiscard]] bool gaps_untouched() const;
  /// Bit for bit.
  bool operator==(const Array&) const = default;

 private:
  [[nodiscard]] std::int64_t byte_of(std::int64_t row, std::int64_t column) const;

  std::int64_t rows_;
  std::int64_t columns_;
  DType type_;
  Order order_;
  std::int64_t row_stride_;
  std::int64_t column_stride_ = 1;
  std::int64_t origin_ = 0;
  std::vector<std::uint8_t> bytes_;
};

/// An array of `value(row, column)`.
template <class Value>
Array make_array(std::int64_t rows, std::int64_t columns, Value value, DType type = DType::Float32,
                 Order order = Order::Contiguous) {
  Array array(rows, columns, type, order);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; ++column) {
      array.set(row, column, value(row, column));
    }
  }
  return array;
}

}  // namespace packmul::test
