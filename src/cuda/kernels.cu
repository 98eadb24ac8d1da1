// Checks a call and picks its kernel.

#include "cuda/kernels.hpp"

#include "cuda/view.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/row_codec.hpp"

namespace packmul::cuda {
namespace {

enum class Kernel : std::uint8_t { None, Integers, Floats, Bfloats, Warpgroups, Sparse };

// Past these rows, decoding for a dense product is quicker.
constexpr int most_sparse_rows = 4;
constexpr int most_float_rows = 16;
constexpr int most_bfloat_rows = 96;
constexpr int most_warpgroup_rows = 256;

// Fewer do not make up for the two launches around a warpgroup's product.
constexpr int fewest_warpgroup_rows = 33;

constexpr auto have_whole_levels = for_each_format([]<std::size_t Format>() {
  return !holds_floats(layout_of<Format>) && has_byte_levels<layout_of<Format>>;
});

Kernel kernel_for(Format format, std::int64_t rows, DType type, Precision precision, int device) {
  if (format.is_sparse()) return rows <= most_sparse_rows ? Kernel::Sparse : Kernel::None;
  const bool is_fast = precision == Precision::Fast;
  const bool has_whole_steps = format.groups().values % step_columns == 0;
  if (rows == 1 && is_fast && have_whole_levels[format.index()] && has_whole_steps)
    return Kernel::Integers;
  // Checking a result would make the host wait, so no other type is rounded to bfloat16.
  if (rows > 1 && architecture(device) >= 80 && type == DType::BFloat16) {
    if (card_of(device).has_warpgroups && rows >= fewest_warpgroup_rows)
      return rows <= most_warpgroup_rows ? Kernel::Warpgroups : Kernel::None;
    return rows <= most_bfloat_rows ? Kernel::Bfloats : Kernel::None;
  }
  return rows <= most_float_rows ? Kernel::Floats : Kernel::None;
}

bool is_within(std::int64_t first, std::int64_t count, std::int64_t size) {
  return first >= 0 && count > 0 && count <= size - first && size <= max_dimension;
}

View checked_view(const char* operation, const DeviceWeight& weight) {
  if (!is_within(weight.first_row, weight.rows, weight.stored_rows) ||
      !is_within(weight.first_column, weight.columns, weight.stored_columns) ||
      weight.stored_columns % weight.format.block_values() != 0)
    fail(operation, ": the view is empty, or does not lie within whole blocks of the weight.");
  const std::size_t stride = tile_bytes(weight.format, weight.stored_columns);
  const std::size_t needed = stride * divide_up(weight.stored_rows, tile_rows);
  if (weight.format.is_sparse() ? weight.size < needed : weight.size != needed)
    fail(operation, ": the weight's tiles take ", needed, " bytes, not ", weight.size, ".");
  if (weight.tiles == nullptr || reinterpret_cast<std::uintptr_t>(weight.tiles) % 16 != 0)
    fail(operation, ": the weight's tiles are not aligned to 16 bytes.");
  const auto first_row = static_cast<int>(weight.first_row % tile_rows);
  return {
      .tiles = weight.tiles + weight.first_row / tile_rows * stride,
      .tile_stride = stride,
      .head = weight.format.is_grouped() ? grouped_head(weight.format, weight.stored_columns)
                                         : GroupedHead{},
      .records_at = static_cast<unsigned>(head_bytes(weight.format, weight.stored_columns)),
      .first_row = first_row,
      .rows = static_cast<int>(weight.rows),
      .tile_count = static_cast<int>(divide_up(first_row + weight.rows, tile_rows)),
      .first_column = static_cast<int>(weight.first_column),
      .columns = static_cast<int>(weight.columns),
      .first_step = static_cast<unsigned>(weight.first_column / step_columns),
      .last_step = static_cast<unsigned>((weight.first_column + weight.columns - 1) / step_columns),
      .scale = weight.scale};
}

}  // namespace

int architecture(int device) { return card_of(device).architecture; }

int warps_for(std::int64_t blocks, std::int64_t pieces, int most, Stream stream) {
  // As many as are resident at once.
  const int wanted = 16 * card_of(stream.device).multiprocessors;
  int warps = most;
  while (warps > 4 && blocks * warps > wanted) warps /= 2;
  return static_cast<int>(divide_up(pieces, divide_up(pieces, warps)));
}

void decode(const DeviceWeight& weight, const std::int64_t* indices, const float* divisors,
            const Matrix& values, Stream stream) {
  const Decoding decoding{checked_view("dequantize", weight), indices, divisors, values};
  if (values.columns != weight.columns || (indices == nullptr && values.rows != weight.rows)) {
    fail("dequantize: a weight of ", weight.rows, " x ", weight.columns,
         " does not fill an output of ", values.rows, " x ", values.columns, ".");
  }
  if (values.rows == 0) return;
  if (weight.format.is_sparse()) return decode_sparse(decoding, stream);
  decode_dense(weight.format.index(), decoding, stream);
}

std::optional<std::size_t> scratch_bytes(const DeviceWeight& weight, std::int64_t rows, DType type,
                                         Precision precision, int device) {
  const Kernel kernel = kernel_for(weight.format, rows, type, precision, device);
  if (kernel == Kernel::None) return std::nullopt;
  if (kernel == Kernel::Bfloats) return piece_bytes(checked_view("linear", weight), rows);
  if (kernel != Kernel::Warpgroups) return 0;
  return warpgroup_scratch_bytes(weight.format.index(), checked_view("linear", weight), rows,
                                 device);
}

void linear(const DeviceWeight& weight, const Product& product, Stream stream) {
  const auto& [x, y, bias, divisors, precision, scratch] = product;
  const Call call{checked_view("linear", weight), x, divisors,
                  bias.value_or(ConstVector{}),   y, scratch};
  if (x.columns != weight.columns || y.rows != x.rows || y.columns != weight.rows ||
      (bias && bias->size != weight.rows)) {
    fail("linear: an input of ", x.rows, " x ", x.columns, ", a weight of ", weight.rows, " x ",
         weight.columns, ", an output of ", y.rows, " x ", y.columns, bias ? " and the bias" : "",
         " do not fit each other.");
  }
  if (x.rows == 0) return;
  const std::size_t format = weight.format.index();
  switch (kernel_for(weight.format, x.rows, x.type, precision, stream.device)) {
    case Kernel::Integers:
      return multiply_in_integers(format, call, stream);
    case Kernel::Floats:
      return multiply_in_floats(format, call, stream);
    case Kernel::Sparse:
      return multiply_sparse(call, stream);
    case Kernel::Bfloats:
      if (scratch == nullptr) fail("linear: these rows need scratch memory.");
      return multiply_in_bfloats(format, call, stream);
    case Kernel::Warpgroups:
      if (scratch == nullptr) fail("linear: these rows need scratch memory.");
      return multiply_in_warpgroups(format, call, stream);
    case Kernel::None:
      fail("linear: no fused kernel takes ", x.rows, " rows.");
  }
}

}  // namespace packmul::cuda
