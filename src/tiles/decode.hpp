#pragma once

#include <cstdint>

#include "packmul/weight.hpp"

namespace packmul {

/// Writes the values of a row of the view to row `place`.
void decode_row(const Weight& weight, std::int64_t row, const Matrix& values, std::int64_t place);

}  // namespace packmul
