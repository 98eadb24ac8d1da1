#pragma once

#include <cstdint>

#include "packmul/weight.hpp"
#include "tiles/geometry.hpp"

namespace packmul {

struct RowPlace {
  const std::uint8_t* tile;
  int lane;
};

/// The tile that holds a row of the view, and the row's lane there.
inline RowPlace locate(const Weight& weight, std::int64_t row) {
  row += weight.first_row();
  return {weight.tiles().data() + row / tile_rows * weight.tile_stride(),
          static_cast<int>(row % tile_rows)};
}

}  // namespace packmul
