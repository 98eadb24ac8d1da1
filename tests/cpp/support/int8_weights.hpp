#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "support/weights.hpp"

namespace packmul::test {

struct Int8Values {
  std::int64_t rows;
  std::int64_t columns;
  std::vector<std::int8_t> codes;
  std::vector<float> scales;

  /// Through the public bytes of int8.
  [[nodiscard]] Weight packed(Format format) const;
};

/// Rounds `level()` for each code. For sparse_int8 most blocks are zero, and their shape changes
/// from tile to tile, so that a few tiles reach every kernel.
Int8Values int8_values(Random& random, Format format, std::int64_t rows, std::int64_t columns,
                       const std::function<float()>& level);

}  // namespace packmul::test
