#include "tiles/row_codec.hpp"

#include "quantize/grids.hpp"
#include "quantize/quantizer.hpp"
#include "tiles/code_records.hpp"
#include "tiles/codebook_records.hpp"
#include "tiles/float_rows.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/int8_geometry.hpp"

namespace packmul {
namespace {

using rows::Index;

/// Walks a row block by block. `Records` moves one block into or out of its record.
template <std::size_t Format, class Records>
struct BlockRows {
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

  static bool encode(const float* values, const float* weights, std::uint8_t* tile, int lane,
                     Index begin, Index end) {
    typename Records::Numbers fitted;
    for (Index done = 0; done < end - begin; done += block) {
      if (!quantize_block(format_specs[Format], values + done,
                          weights == nullptr ? nullptr : weights + done, fitted))
        return false;
      Records::put(fitted, tile + record_at(begin + done), lane);
    }
    return true;
  }

  static void grids(const std::uint8_t* tile, int lane, Index begin, Index end, float* steps,
                    float* origins) {
    constexpr Layout layout = format_specs[Format].layout;
    Block numbers;
    for (Index column = begin; column < end; column += block) {
      Records::get(tile + record_at(column), lane, numbers);
      for (int group = 0; group < block / layout.group; ++group) {
        const Grid grid = grid_of<layout>(numbers, group);
        *steps++ = grid.step;
        *origins++ = grid.origin;
      }
    }
  }

  static void round(const float* values, const std::uint8_t* source, std::uint8_t* tile, int lane,
                    Index begin, Index end) {
    Block numbers;
    for (Index column = begin; column < end; column += block, values += block) {
      Records::get(source + record_at(column), lane, numbers);
      round_to_grids<format_specs[Format].layout>(values, numbers);
      Records::put(numbers, tile + record_at(column), lane);
    }
  }
};

template <std::size_t Format>
consteval auto rows_for() {
  constexpr Family family = format_specs[Format].layout.family;
  if constexpr (family == Family::Codes) {
    return BlockRows<Format, rows::CodeRecords<Format>>{};
  } else if constexpr (family == Family::BaseThree) {
    return BlockRows<Format, rows::BaseThreeRecords>{};
  } else if constexpr (family == Family::Codebook) {
    return BlockRows<Format, rows::CodebookRecords<Format>>{};
  } else {
    return rows::FloatRows<family>{};
  }
}

constexpr auto codecs = for_each_format([]<std::size_t Format>() {
  constexpr Geometry place = geometry<format_specs[Format].layout>;
  if constexpr (format_specs[Format].is_sparse) {
    return RowCodec{chunk_columns, sizeof(SparseRecord)};
  } else if constexpr (format_specs[Format].layout.scale == Scale::Row ||
                       format_specs[Format].layout.scale == Scale::Grouped) {
    return RowCodec{place.record_columns, place.record_bytes};
  } else {
    using Rows = decltype(rows_for<Format>());
    RowCodec codec{place.record_columns, place.record_bytes, Rows::pack, Rows::unpack,
                   Rows::encode};
    constexpr Family family = format_specs[Format].layout.family;
    if constexpr (family == Family::Codes || family == Family::BaseThree) {
      codec.grids = Rows::grids;
      codec.round = Rows::round;
    }
    return codec;
  }
});

}  // namespace

const RowCodec& row_codec(Format format) noexcept { return codecs[format.index()]; }

std::size_t head_bytes(Format format, std::int64_t columns) {
  if (format.is_grouped()) return grouped_head(format, columns).bytes;
  return format.has_row_scales() ? sizeof(TileHead) : 0;
}

std::size_t tile_bytes(Format format, std::int64_t columns) {
  const RowCodec& codec = row_codec(format);
  return head_bytes(format, columns) +
         divide_up(columns, codec.record_columns) * codec.record_bytes;
}

}  // namespace packmul
