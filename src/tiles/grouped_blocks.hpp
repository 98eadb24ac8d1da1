#pragma once

// The two public forms of a grouped weight: its bytes, and its codes beside its scales.

#include <cstdint>
#include <span>

#include "packmul/weight.hpp"

namespace packmul {

/// Throws an Error unless the view's groups are the stored ones, or parts of them at the end.
void check_starts_a_group(const char* operation, const Weight& weight);

/// These two are given the right number of bytes.
Weight grouped_from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                           std::int64_t columns, const Executor& executor);
void grouped_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                       const Executor& executor);

Weight grouped_from_codes(std::span<const std::uint8_t> codes, const ConstMatrix& scales,
                          std::span<const std::uint8_t> zero_points, Format format,
                          std::int64_t columns, const Executor& executor);
void grouped_to_codes(const Weight& weight, std::span<std::uint8_t> codes, const Matrix& scales,
                      std::span<std::uint8_t> zero_points, const Executor& executor);

}  // namespace packmul
