#pragma once

#include <cstdint>
#include <optional>

#include "packmul/backend.hpp"
#include "packmul/executor.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

/// Codes that stand for `(code - zero_point) * scale`. The zero point is 0 to 255.
template <class Byte>
struct QuantizedMatrix {
  Byte* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  float scale = 1;
  int zero_point = 0;
  std::int64_t row_stride = columns;
  std::int64_t column_stride = 1;
};

using ConstUint8Matrix = QuantizedMatrix<const std::uint8_t>;
using Uint8Matrix = QuantizedMatrix<std::uint8_t>;

struct Uint8Options {
  std::optional<ConstVector> bias = std::nullopt;
  bool relu = false;
  Backend backend = Backend();
};

/// y = x * weight^T + bias, for a weight in int8 or sparse_int8. The integer sums are exact, so all
/// back ends give the same bits. Codes of y are rounded to nearest, ties to even, and clamped.
void uint8_linear(ConstUint8Matrix x, const Weight& weight, Uint8Matrix y,
                  const Uint8Options& options = {}, const Executor& executor = Threads());

/// The same with floats as outputs.
void uint8_linear(ConstUint8Matrix x, const Weight& weight, Matrix y,
                  const Uint8Options& options = {}, const Executor& executor = Threads());

}  // namespace packmul
