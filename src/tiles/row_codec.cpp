#include "tiles/row_codec.hpp"

#include "tiles/block_rows.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/int8_geometry.hpp"

namespace packmul {
namespace {

constexpr auto codecs = for_each_format([]<std::size_t Format>() {
  constexpr RecordGeometry place = geometry<format_specs[Format].layout>;
  if constexpr (format_specs[Format].is_sparse) {
    return RowCodec{chunk_columns, sizeof(SparseRecord)};
  } else if constexpr (rows::has_plain_records(format_specs[Format].layout)) {
    using Rows = decltype(rows::rows_for<Format>());
    return RowCodec{place.record_columns, place.record_bytes, Rows::pack, Rows::unpack};
  } else {
    return RowCodec{place.record_columns, place.record_bytes};
  }
});

}  // namespace

const RowCodec& row_codec(Format format) noexcept { return codecs[format.index()]; }

std::size_t head_bytes(Format format, std::int64_t columns) {
  return format.has_row_scales() ? sizeof(TileHead) : grouped_head(format, columns).bytes;
}

std::size_t tile_bytes(Format format, std::int64_t columns) {
  const RowCodec& codec = row_codec(format);
  return head_bytes(format, columns) +
         divide_up(columns, codec.record_columns) * codec.record_bytes;
}

}  // namespace packmul
