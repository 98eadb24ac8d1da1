#pragma once

#include <cstdint>
#include <optional>

#include "packmul/executor.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

struct SparsifyOptions {
  /// Blocks at the weight's edges may be smaller.
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 4;
  /// The share of blocks that become zero: those with the least sum of squares.
  double sparsity = 0;
  /// The mean square of each column's activations, by which its squares count.
  std::optional<ConstVector> importance = std::nullopt;
  /// One scale for all rows instead of one for each.
  bool one_scale = false;
  /// Each row's scale, for values that are codes times these already.
  std::optional<ConstVector> scales = std::nullopt;
};

/// Prunes and quantizes. The result is in sparse_int8, or in int8 if too few values are zero for
/// that to pay. Throws an Error if a value is NaN or infinite.
Weight sparsify(ConstMatrix values, const SparsifyOptions& options = {},
                const Executor& executor = Threads());

}  // namespace packmul
