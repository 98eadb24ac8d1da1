#pragma once

#include <cstdint>

#include "packmul/format.hpp"

namespace packmul {

/// Moves columns `begin` up to `end` of one row into or out of its tile; `lane` is the row's place
/// there. Both are multiples of the format's block, and `bytes` and `values` start at `begin`.
struct RowCodec {
  using Index = std::int64_t;

  int record_columns;
  int record_bytes;
  void (*pack)(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin, Index end);
  void (*unpack)(const std::uint8_t* tile, int lane, Index begin, Index end, std::uint8_t* bytes);
  /// The values are finite. False when they are too large for the format.
  bool (*encode)(const float* values, std::uint8_t* tile, int lane, Index begin, Index end);
  void (*decode)(const std::uint8_t* tile, int lane, Index begin, Index end, float* values);
};

const RowCodec& row_codec(Format format) noexcept;

}  // namespace packmul
