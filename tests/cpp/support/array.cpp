#include "support/array.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace packmul::test {
namespace {

constexpr std::uint8_t nan_byte = 0xFF;
constexpr int sign_bit = 0x8000;

struct ShortFloat {
  int fraction_bits;
  int least_exponent;
  int infinity;
};

ShortFloat short_float(DType type) {
  return type == DType::Float16 ? ShortFloat{10, -14, 0x7C00} : ShortFloat{7, -126, 0x7F80};
}

std::int64_t size_of(DType type) { return type == DType::Float32 ? 4 : 2; }

float from_bits(std::uint16_t bits, DType type) {
  const auto [fraction_bits, least_exponent, infinity] = short_float(type);
  const int magnitude = bits & ~sign_bit;
  if (magnitude > infinity) return NAN;
  const int octave = std::max((magnitude >> fraction_bits) - 1, 0);
  const auto steps = static_cast<float>(magnitude - (octave << fraction_bits));
  const float value =
      magnitude == infinity ? INFINITY : std::ldexp(steps, octave + least_exponent - fraction_bits);
  return (bits & sign_bit) != 0 ? -value : value;
}

}  // namespace

std::string_view name_of(DType type) {
  return std::array{"float32", "bfloat16", "float16"}.at(static_cast<std::size_t>(type));
}

std::string_view name_of(Order order) {
  return std::array{"contiguous",    "padded",           "transposed",   "spaced",
                    "reversed rows", "reversed columns", "repeated row", "repeated column"}
      .at(static_cast<std::size_t>(order));
}

// By arithmetic, to be independent of the library's bit tricks.
std::uint16_t to_bits(float value, DType type) {
  const auto [fraction_bits, least_exponent, infinity] = short_float(type);
  if (std::isnan(value)) return 0x7FFF;
  int magnitude = infinity;
  if (std::isfinite(value)) {
    const int exponent = std::max(std::ilogb(value), least_exponent);
    const auto steps =
        static_cast<int>(std::lrint(std::ldexp(std::abs(value), fraction_bits - exponent)));
    magnitude = std::min(((exponent - least_exponent) << fraction_bits) + steps, infinity);
  }
  return static_cast<std::uint16_t>(magnitude | (std::signbit(value) ? sign_bit : 0));
}

float rounded(float value, DType type) {
  return type == DType::Float32 ? value : from_bits(to_bits(value, type), type);
}

Array::Array(std::int64_t rows, std::int64_t columns, DType type, Order order)
    : rows_(rows), columns_(columns), type_(type), order_(order), row_stride_(columns) {
  if (rows == 0 || columns == 0) return;
  switch (order) {
    case Order::Contiguous:
      break;
    case Order::Padded:
      row_stride_ = columns + 19;
      break;
    case Order::Transposed:
      row_stride_ = 1;
      column_stride_ = rows;
      break;
    case Order::Spaced:
      row_stride_ = 3 * columns;
      column_stride_ = 3;
      break;
    case Order::ReversedRows:
      row_stride_ = -columns - 1;
      origin_ = (rows - 1) * -row_stride_;
      break;
    case Order::ReversedColumns:
      column_stride_ = -1;
      origin_ = columns - 1;
      break;
    case Order::RepeatedRow:
      row_stride_ = 0;
      break;
    case Order::RepeatedColumn:
      row_stride_ = 1;
      column_stride_ = 0;
      break;
  }
  const std::int64_t span =
      (rows - 1) * std::abs(row_stride_) + (columns - 1) * std::abs(column_stride_) + 1;
  bytes_.assign(span * size_of(type), nan_byte);
}

std::int64_t Array::byte_of(std::int64_t row, std::int64_t column) const {
  return (origin_ + row * row_stride_ + column * column_stride_) * size_of(type_);
}

float Array::get(std::int64_t row, std::int64_t column) const {
  const std::uint8_t* place = &bytes_[byte_of(row, column)];
  if (type_ == DType::Float32) {
    float value = 0;
    std::memcpy(&value, place, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, place, sizeof bits);
  return from_bits(bits, type_);
}

void Array::set(std::int64_t row, std::int64_t column, float value) {
  std::uint8_t* place = &bytes_[byte_of(row, column)];
  if (type_ == DType::Float32) {
    std::memcpy(place, &value, sizeof value);
  } else {
    const std::uint16_t bits = to_bits(value, type_);
    std::memcpy(place, &bits, sizeof bits);
  }
}

std::vector<float> Array::values() const {
  std::vector<float> all(rows_ * columns_);
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; ++column) {
      all[row * columns_ + column] = get(row, column);
    }
  }
  return all;
}

ConstMatrix Array::input() const {
  return {bytes_.data() + byte_of(0, 0), rows_, columns_, type_, row_stride_, column_stride_};
}

ConstVector Array::first_row() const { return {input().data, columns_, type_, column_stride_}; }

Matrix Array::output() {
  return {bytes_.data() + byte_of(0, 0), rows_, columns_, type_, row_stride_, column_stride_};
}

bool Array::gaps_untouched() const {
  if (std::ssize(bytes_) == rows_ * columns_ * size_of(type_)) return true;
  std::vector<std::uint8_t> gaps = bytes_;
  for (std::int64_t row = 0; row < rows_; ++row) {
    for (std::int64_t column = 0; column < columns_; ++column) {
      std::fill_n(gaps.begin() + byte_of(row, column), size_of(type_), nan_byte);
    }
  }
  return std::ranges::count(gaps, nan_byte) == std::ssize(gaps);
}

}  // namespace packmul::test
