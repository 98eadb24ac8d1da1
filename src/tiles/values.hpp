#pragma once

// Between the caller's numbers and float32, for all but products.

#include <cstdint>
#include <span>

#include "packmul/format.hpp"
#include "packmul/matrix.hpp"

namespace packmul {

void read_values(ConstVector from, float* to);
void write_values(std::span<const float> from, const Matrix& to, std::int64_t row,
                  std::int64_t column);

bool all_finite(std::span<const float> values);

/// Names the worst of some values, which start at `column`.
[[noreturn]] void fail_to_quantize(std::span<const float> values, Format format, std::int64_t row,
                                   std::int64_t column);

}  // namespace packmul
