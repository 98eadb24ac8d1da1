#pragma once

// One row of a grouped format, into and out of its tile.

#include <cstdint>
#include <functional>
#include <vector>

#include "packmul/weight.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

/// Empty for a format of another family.
GroupedHead grouped_head(Format format, std::int64_t columns);

struct GroupedRow {
  /// Room for a row of this length, all zero.
  GroupedRow(Format format, std::int64_t columns);

  std::vector<std::uint8_t> codes;    // as public, a byte each, padded to whole steps
  std::vector<std::uint32_t> scales;  // their bits
  std::vector<std::uint8_t> zero_points;
};

/// `source(row, numbers)` sets all of a row's numbers, and leaves the padding.
Weight pack_grouped(Format format, std::int64_t rows, std::int64_t columns, std::int64_t cost,
                    const std::function<void(std::int64_t, GroupedRow&)>& source,
                    const Executor& executor);

/// The view's codes, and each group that it touches.
GroupedRow read_grouped_row(const Weight& weight, std::int64_t row);

}  // namespace packmul
