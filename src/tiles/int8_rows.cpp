#include "tiles/int8_rows.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "tiles/row_codec.hpp"
#include "tiles/row_place.hpp"
#include "tiles/row_words.hpp"

namespace packmul {
namespace {

/// Dense tiles count codes from -128, as the kernels for all plain codes expect.
constexpr std::uint32_t to_unsigned = 0x80 * each_byte;
/// The sum of so many codes fits a head.
constexpr std::int64_t most_columns = 1 << 24;

const SparseRecord* records_of(const std::uint8_t* tile) {
  return reinterpret_cast<const SparseRecord*>(tile + sizeof(TileHead));
}

SparseRecord* records_of(std::uint8_t* tile) {
  return reinterpret_cast<SparseRecord*>(tile + sizeof(TileHead));
}

int columns_in_chunk(const Weight& weight, std::int64_t chunk) {
  return static_cast<int>(std::min<std::int64_t>(
      chunk_columns, round_up(weight.stored_columns(), step_columns) - chunk * chunk_columns));
}

void pack_dense(const Band& band, std::uint8_t* lines) {
  for (std::int64_t column = 0; column < band.columns(); column += 4) {
    for (int lane = 0; lane < tile_rows; ++lane, lines += 4) {
      const auto* four = reinterpret_cast<const std::uint8_t*>(band.row(lane)) + column;
      rows::write(lines, rows::read<std::uint32_t>(four) ^ to_unsigned);
    }
  }
}

void read_dense_row(const std::uint8_t* lines, int lane, int columns, std::int8_t* codes) {
  for (int column = 0; column < columns; column += 4, lines += line_bytes) {
    rows::write(reinterpret_cast<std::uint8_t*>(codes) + column,
                rows::read<std::uint32_t>(lines + 4 * lane) ^ to_unsigned);
  }
}

}  // namespace

Weight pack_int8(Format format, std::int64_t rows, std::int64_t columns, const RowSource& source,
                 const Executor& executor) {
  if (columns > most_columns)
    fail(format.name(), " holds rows of at most ", most_columns, " values, not ", columns, ".");
  const std::size_t stride = tile_bytes(format, columns);
  const std::int64_t count = divide_up(rows, tile_rows);
  std::size_t size = count * stride;
  std::shared_ptr<std::uint8_t> tiles = allocate_tiles(size);
  std::vector<std::vector<std::uint8_t>> strips(format.is_sparse() ? count : 0);

  parallel_for(executor, count, 2 * tile_rows * columns, [&](std::int64_t index) {
    std::uint8_t* tile = tiles.get() + index * stride;
    auto& head = *reinterpret_cast<TileHead*>(tile);
    Band band(columns);
    for (int lane = 0; lane < std::min<std::int64_t>(tile_rows, rows - index * tile_rows); ++lane) {
      head.scales[lane] = source(index * tile_rows + lane, band.row(lane));
      head.sums[lane] = std::accumulate(band.row(lane), band.row(lane) + columns, 0);
    }
    if (format.is_sparse()) {
      strips[index] = pack_sparse(band, records_of(tile));
    } else {
      pack_dense(band, tile + sizeof head);
    }
  });

  if (format.is_sparse()) {
    for (const auto& bytes : strips) size += bytes.size();
    const std::shared_ptr<std::uint8_t> front = std::exchange(tiles, allocate_tiles(size));
    std::uint8_t* next = std::copy_n(front.get(), count * stride, tiles.get());
    for (std::int64_t index = 0; index < count; ++index) {
      SparseRecord* record = records_of(tiles.get() + index * stride);
      for (std::int64_t first = 0; first < columns; first += chunk_columns, ++record)
        record->distance += next - reinterpret_cast<std::uint8_t*>(record);
      next = std::ranges::copy(strips[index], next).out;
    }
  }
  return Weight::from_tiles(tiles, size, format, rows, columns);
}

float read_int8_row(const Weight& weight, std::int64_t row, std::int64_t column, std::int64_t count,
                    std::int8_t* codes) {
  column += weight.first_column();
  const auto [tile, lane] = locate(weight, row);
  for (const std::int64_t end = column + count; column < end;) {
    const std::int64_t chunk = column / chunk_columns;
    const int columns = columns_in_chunk(weight, chunk);
    std::array<std::int8_t, chunk_columns> all;
    if (weight.format().is_sparse()) {
      read_sparse_row(records_of(tile)[chunk], lane, columns, all.data());
    } else {
      read_dense_row(tile + sizeof(TileHead) + chunk * dense_chunk_bytes, lane, columns,
                     all.data());
    }
    const std::int64_t taken = std::min(end, (chunk + 1) * chunk_columns) - column;
    codes = std::copy_n(all.data() + column % chunk_columns, taken, codes);
    column += taken;
  }
  return reinterpret_cast<const TileHead*>(tile)->scales[lane];
}

void check_sparse_tiles(const Weight& weight) {
  for (std::int64_t tile = 0; tile < divide_up(weight.rows(), tile_rows); ++tile) {
    const SparseRecord* records = records_of(weight.tiles().data() + tile * weight.tile_stride());
    for (std::int64_t chunk = 0; chunk * chunk_columns < weight.columns(); ++chunk) {
      if (is_sound(records[chunk], columns_in_chunk(weight, chunk), weight.tiles())) continue;
      fail("from_tiles: the sparse tiles are damaged: the indices from row ", tile * tile_rows,
           ", column ", chunk * chunk_columns, " on lie out of bounds.");
    }
  }
}

}  // namespace packmul
