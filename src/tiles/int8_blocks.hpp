#pragma once

// The public bytes of int8 and sparse_int8, as docs/formats.md gives them.

#include <cstdint>
#include <span>

#include "packmul/weight.hpp"

namespace packmul {

// The caller checks the size of dense blocks. That of sparse ones is checked here.

Weight int8_from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                        std::int64_t columns, const Executor& executor);
void int8_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks, const Executor& executor);

Weight sparse_from_blocks(std::span<const std::uint8_t> bytes, Format format, std::int64_t rows,
                          std::int64_t columns, const Executor& executor);
void sparse_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                      const Executor& executor);
std::size_t sparse_blocks_size(const Weight& weight);

}  // namespace packmul
