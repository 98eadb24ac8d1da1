#include "tiles/plain_blocks.hpp"

#include <algorithm>

#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "tiles/row_codec.hpp"
#include "tiles/row_place.hpp"

namespace packmul {

Weight pack_plain(Format format, std::int64_t rows, std::int64_t columns,
                  std::int64_t cost_per_value, const FillRow& fill_row, const Executor& executor) {
  const std::size_t stride = tile_bytes(format, columns);
  const std::int64_t count = columns == 0 ? 0 : divide_up(rows, tile_rows);
  const std::shared_ptr<std::uint8_t> tiles = allocate_tiles(count * stride);
  parallel_for(executor, count, tile_rows * columns * cost_per_value, [&](std::int64_t tile) {
    for (int lane = 0; lane < std::min<std::int64_t>(tile_rows, rows - tile * tile_rows); ++lane)
      fill_row(tile * tile_rows + lane, tiles.get() + tile * stride, lane);
  });
  return Weight::from_tiles(tiles, count * stride, format, rows, columns);
}

std::size_t plain_blocks_size(const Weight& weight) {
  const Format format = weight.format();
  const std::int64_t first = weight.first_column();
  if (first % format.block_values() != 0 || weight.columns() % format.block_values() != 0) {
    fail("to_blocks: columns ", first, " to ", first + weight.columns(), " cut through ",
         format.name(), "'s blocks of ", format.block_values(), " values.");
  }
  return weight.rows() * format.row_bytes(weight.columns());
}

Weight plain_from_blocks(std::span<const std::uint8_t> blocks, Format format, std::int64_t rows,
                         std::int64_t columns, const Executor& executor) {
  const std::int64_t row_bytes = format.row_bytes(columns);
  const auto pack_row = [&](std::int64_t row, std::uint8_t* tile, int lane) {
    row_codec(format).pack(blocks.data() + row * row_bytes, tile, lane, 0, columns);
  };
  return pack_plain(format, rows, columns, 1, pack_row, executor);
}

void plain_to_blocks(const Weight& weight, std::span<std::uint8_t> blocks,
                     const Executor& executor) {
  const std::int64_t row_bytes = weight.format().row_bytes(weight.columns());
  const std::int64_t first = weight.first_column();
  parallel_for(executor, weight.rows(), weight.columns(), [&](std::int64_t row) {
    const auto [tile, lane] = locate(weight, row);
    row_codec(weight.format())
        .unpack(tile, lane, first, first + weight.columns(), blocks.data() + row * row_bytes);
  });
}

}  // namespace packmul
