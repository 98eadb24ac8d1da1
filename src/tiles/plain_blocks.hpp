#pragma once

// Formats whose rows are nothing but blocks of one size, as ggml's are.

#include <cstdint>
#include <functional>
#include <span>

#include "packmul/weight.hpp"

namespace packmul {

/// Writes a row into its lane of a zeroed tile.
using FillRow = std::function<void(std::int64_t row, std::uint8_t* tile, int lane)>;

/// The cost is in rough cycles, to judge whether the job is worth threads.
Weight pack_plain(Format format, std::int64_t rows, std::int64_t columns,
                  std::int64_t cost_per_value, const FillRow& fill_row, const Executor& executor);

std::size_t plain_blocks_size(const Weight& weight);

/// These two are given the right number of bytes.
Weight plain_from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                         std::int64_t columns, const Executor& executor);
void plain_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                     const Executor& executor);

}  // namespace packmul
