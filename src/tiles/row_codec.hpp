#pragma once

#include <cstdint>

#include "packmul/format.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {

/// Moves columns `begin` up to `end` of one row into or out of its tile; `lane` is the row's place
/// there. Both are multiples of the format's block, and `bytes` starts at `begin`.
struct RowCodec {
  using Index = std::int64_t;

  int record_columns;
  int record_bytes;
  // These are null for the formats that int8_rows.hpp and grouped_rows.hpp serve.
  void (*pack)(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin,
               Index end) = nullptr;
  void (*unpack)(const std::uint8_t* tile, int lane, Index begin, Index end,
                 std::uint8_t* bytes) = nullptr;
};

const RowCodec& row_codec(Format format) noexcept;

/// What lies before a tile's records, and the whole tile, for rows of this length.
std::size_t head_bytes(Format format, std::int64_t columns);
std::size_t tile_bytes(Format format, std::int64_t columns);

}  // namespace packmul
