#pragma once

// What differs between the kinds of format when a weight is made or taken apart. The members of
// Weight check their arguments, and then call these.

#include <cstdint>
#include <span>

#include "packmul/weight.hpp"
#include "quantize/importance.hpp"

namespace packmul {

struct WeightCodec {
  Weight (*quantize)(const ConstMatrix& values, Format format, const Importance& importance,
                     const Executor& executor);
  Weight (*from_blocks)(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                        std::int64_t columns, const Executor& executor);
  void (*to_blocks)(const Weight& weight, std::span<std::uint8_t> blocks, const Executor& executor);
  /// Throws an Error if the view has no public bytes.
  std::size_t (*blocks_size)(const Weight& weight);
  /// Otherwise the size depends on the values, and `from_blocks` and `to_blocks` check it.
  bool has_fixed_size = true;
  // These are for formats with `group_values()`.
  void (*grids)(const Weight& weight, const Matrix& steps, const Matrix& origins,
                const Executor& executor) = nullptr;
  Weight (*round)(const Weight& weight, const ConstMatrix& values,
                  const Executor& executor) = nullptr;
};

const WeightCodec& weight_codec(Format format) noexcept;

}  // namespace packmul
