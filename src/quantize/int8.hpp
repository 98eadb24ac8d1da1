#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "packmul/weight.hpp"
#include "quantize/importance.hpp"

namespace packmul {

/// Throws an Error if a value is not finite, or too large for a scale of int8.
std::vector<float> checked_row(const ConstMatrix& values, std::int64_t row,
                               Format format = Format("int8"));

/// Gives the largest magnitude the code 127.
float int8_scale(std::span<const float> values);

void round_to_int8(std::span<const float> values, float scale, std::int8_t* codes);

Weight quantize_int8(const ConstMatrix& values, Format format, const Importance& importance,
                     const Executor& executor);

}  // namespace packmul
