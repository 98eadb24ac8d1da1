// Between files and packed weights. Nothing else in this folder needs formats or kernels.

#include <algorithm>

#include "gguf/keys.hpp"
#include "gguf/types.hpp"
#include "gguf/writer.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"
#include "tiles/geometry.hpp"
#include "tiles/row_codec.hpp"

namespace packmul::gguf {
namespace {

/// Blocks pass through a buffer of about this size, which stays in a core's own cache.
constexpr std::int64_t read_slab_bytes = 64 << 10;
constexpr std::int64_t write_slab_bytes = 4 << 20;

Format format_of(const Tensor& tensor) {
  for (const Format format : formats()) {
    if (format.base_name() == tensor.type) return format;
  }
  fail("tensor ", quote(tensor.name), " has the type ", tensor.type,
       ", which is no format for weights.");
}

/// The rows, in whole tiles, that come nearest to `bytes`.
std::int64_t slab_rows(std::int64_t row_bytes, std::int64_t bytes) {
  return divide_up(bytes, std::max<std::int64_t>(1, row_bytes) * tile_rows) * tile_rows;
}

Weight read_matrix(const Reader& reader, const Tensor& tensor, std::int64_t columns,
                   const Executor& executor) {
  const Format format = format_of(tensor);
  const std::int64_t values = count_values(tensor.shape);
  if (columns < 0 || columns % format.block_values() != 0 ||
      (columns == 0 ? values : values % columns) != 0) {
    fail("tensor ", quote(tensor.name), " of shape ", shape_text(tensor.shape),
         " does not divide into rows of ", columns, " values in blocks of ", format.block_values(),
         ".");
  }
  const std::int64_t rows =
      columns == 0 ? count_values(std::span(tensor.shape).first(tensor.shape.size() - 1))
                   : values / columns;
  if (std::max(rows, columns) > max_dimension) {
    fail("tensor ", quote(tensor.name), " is ", rows, " x ", columns, ", and a weight has at most ",
         max_dimension, " rows and columns.");
  }
  const std::int64_t row_bytes = format.row_bytes(columns);
  const std::int64_t step = slab_rows(row_bytes, read_slab_bytes);
  const std::size_t stride = tile_bytes(format, columns);
  const std::size_t size = divide_up(rows, tile_rows) * stride;
  const std::shared_ptr<std::uint8_t> tiles = allocate_tiles(size);
  const std::int64_t slabs = columns == 0 ? 0 : divide_up(rows, step);
  parallel_for(executor, slabs, step * row_bytes, [&](std::int64_t slab) {
    const std::int64_t first = slab * step;
    const std::int64_t count = std::min(step, rows - first);
    const auto blocks = std::make_unique_for_overwrite<std::uint8_t[]>(count * row_bytes);
    reader.read(tensor.name, std::span(blocks.get(), count * row_bytes), first * row_bytes,
                Threads(1));
    for (std::int64_t row = first; row < first + count; ++row) {
      row_codec(format).pack(&blocks[(row - first) * row_bytes],
                             tiles.get() + row / tile_rows * stride,
                             static_cast<int>(row % tile_rows), 0, columns);
    }
  });
  return Weight::from_tiles(tiles, size, format, rows, columns);
}

float scale_of(const Reader& reader, const Tensor& tensor) {
  const std::optional<std::string> name = scale_name(tensor.name);
  const Tensor* scale = name ? reader.find(*name) : nullptr;
  float value = 1;
  if (scale != nullptr && scale->type == "f32" && scale->size() == sizeof value) {
    reader.read(scale->name, {reinterpret_cast<std::uint8_t*>(&value), sizeof value});
  } else if (scale != nullptr && tensor.type == "nvfp4") {
    fail("tensor ", quote(scale->name), " is not the single f32 value that a weight can carry.");
  }
  return value;
}

}  // namespace

Weight Reader::weight(std::string_view name, const Executor& executor) const {
  const Tensor& tensor = tensors()[index_of(name)];
  return reading(parts()[0].path, [&] {
    const float scale = scale_of(*this, tensor);
    return read_matrix(*this, tensor, row_length(tensor.shape), executor).scaled(scale);
  });
}

Weight Reader::matrix(std::string_view name, std::int64_t columns, const Executor& executor) const {
  const Tensor& tensor = tensors()[index_of(name)];
  return reading(parts()[0].path, [&] { return read_matrix(*this, tensor, columns, executor); });
}

void Writer::write(std::string_view name, const Weight& weight, const Executor& executor) {
  State& it = state();
  const State::Slot& slot = it.due(name);
  writing(it.path, [&] {
    const Tensor& tensor = slot.tensor;
    const std::int64_t columns = row_length(tensor.shape);
    const bool spans_rows = columns % weight.format().block_values() != 0;
    if (weight.format().name() != tensor.type || (weight.columns() != columns && !spans_rows) ||
        weight.blocks_size() > slot.size - slot.written) {
      fail("tensor ", quote(name), " is planned as ", shape_text(tensor.shape), " in ", tensor.type,
           ", so it has no room for ", weight.rows(), " x ", weight.columns(), " values in ",
           weight.format().name(), ".");
    }
    if (const auto scale = scale_name(name);
        weight.scale() != 1 && !(scale && it.indices.contains(*scale))) {
      fail("tensor ", quote(name), " has the scale ", weight.scale(),
           ", which needs a tensor X.scale beside X.weight.");
    }
    if (weight.blocks_size() == 0) return;

    const std::int64_t step = slab_rows(weight.blocks_size() / weight.rows(), write_slab_bytes);
    std::vector<std::uint8_t> blocks;
    for (std::int64_t first = 0; first < weight.rows(); first += step) {
      const Weight slab = weight.slice_rows(first, std::min(first + step, weight.rows()));
      blocks.resize(slab.blocks_size());
      slab.to_blocks(blocks, executor);
      write(name, blocks);
    }
  });
}

}  // namespace packmul::gguf
