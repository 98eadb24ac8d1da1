#pragma once

#include <cstdint>

#include "kernels/interface.hpp"
#include "packmul/linear.hpp"

namespace packmul {

/// The checked arguments of a product, and the whole tiles and records that cover the weight's
/// view. Columns and steps count inputs, and tiles count outputs, in a transposed product too.
struct Call {
  Call(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
       const LinearOptions& options, const Executor& executor);

  const ConstMatrix& x;
  const Matrix& y;
  const LinearOptions& options;
  const Executor& executor;
  const BackendKernels& kernels;
  const FormatKernels& format_kernels;
  const LowRank* low_rank;  // null unless it adds something

  bool transposed;
  float scale;
  const std::uint8_t* tiles;
  std::size_t tile_stride;
  /// Where the outputs of a transposed product start in the tiles.
  std::int64_t first_step = 0;
  int outputs_before;
  std::int64_t tile_count;
  int columns_before;
  int columns_after;
  std::int64_t steps;
};

/// Up to this many rows, a product waits for the weights more than for its arithmetic.
inline constexpr int few_rows = 8;

}  // namespace packmul
