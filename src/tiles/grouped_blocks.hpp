#pragma once

// The two public forms of a grouped weight: its bytes, and its codes beside its scales.

#include <cstdint>
#include <span>

#include "packmul/weight.hpp"

namespace packmul {

std::size_t grouped_blocks_size(const Weight& weight);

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
