#pragma once

// One row in its tile, for each format whose records hold all of its numbers.

#include "tiles/code_records.hpp"
#include "tiles/codebook_records.hpp"
#include "tiles/float_rows.hpp"

namespace packmul::rows {

/// Walks a row block by block. `Records` moves one block into or out of its record.
template <std::size_t Format, class Records>
struct BlockRows {
  using BlockRecords = Records;
  static constexpr int block = format_specs[Format].layout.block;
  static constexpr int block_bytes = format_specs[Format].block_bytes;

  static Index record_at(Index column) {
    return column / block * geometry<format_specs[Format].layout>.record_bytes;
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin,
                   Index end) {
    typename Records::Numbers numbers;
    for (Index column = begin; column < end; column += block, bytes += block_bytes) {
      Records::pack(bytes, tile + record_at(column), lane, numbers);
    }
  }

  static void unpack(const std::uint8_t* tile, int lane, Index begin, Index end,
                     std::uint8_t* bytes) {
    typename Records::Numbers numbers;
    for (Index column = begin; column < end; column += block, bytes += block_bytes) {
      Records::unpack(tile + record_at(column), lane, bytes, numbers);
    }
  }
};

template <std::size_t Format>
consteval auto rows_for() {
  constexpr Family family = format_specs[Format].layout.family;
  if constexpr (family == Family::Codes) {
    return BlockRows<Format, CodeRecords<Format>>{};
  } else if constexpr (family == Family::BaseThree) {
    return BlockRows<Format, BaseThreeRecords>{};
  } else if constexpr (family == Family::Codebook) {
    return BlockRows<Format, CodebookRecords<Format>>{};
  } else {
    return FloatRows<family>{};
  }
}

/// int8_rows.hpp and grouped_rows.hpp serve the others.
consteval bool has_plain_records(const Layout& layout) {
  return layout.scale != Scale::Row && layout.scale != Scale::Grouped;
}

}  // namespace packmul::rows
