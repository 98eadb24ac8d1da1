#pragma once

#include <cstdint>

#include "packmul/format.hpp"

namespace packmul {

/// Quantizes part of one row into its tile, for a format that has `RowCodec::pack`, and with the
/// arguments of that.
struct RowQuantizer {
  using Index = std::int64_t;

  /// The values are finite. False when they are too large for the format. `weights`
  /// are those of `quantize_block`.
  bool (*encode)(const float* values, const float* weights, std::uint8_t* tile, int lane,
                 Index begin, Index end) = nullptr;
  // These are for formats with `group_values()`. `round` takes the scales from `source`.
  void (*grids)(const std::uint8_t* tile, int lane, Index begin, Index end, float* steps,
                float* origins) = nullptr;
  void (*round)(const float* values, const std::uint8_t* source, std::uint8_t* tile, int lane,
                Index begin, Index end) = nullptr;
};

const RowQuantizer& row_quantizer(Format format) noexcept;

}  // namespace packmul
