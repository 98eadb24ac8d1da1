#include "linear/call.hpp"

#include "runtime/arithmetic.hpp"
#include "tiles/row_codec.hpp"

namespace packmul {

Call::Call(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
           const LinearOptions& options, const Executor& executor)
    : x(x),
      y(y),
      options(options),
      executor(executor),
      kernels(options.backend.kernels()),
      format_kernels(kernels.formats[weight.format().index()]),
      low_rank(options.low_rank && options.low_rank->gains.size > 0 ? &*options.low_rank : nullptr),
      transposed(transposed),
      scale(weight.scale()),
      tiles(weight.tiles().data() + weight.first_row() / tile_rows * weight.tile_stride()),
      tile_stride(weight.tile_stride()) {
  const auto rows_before = static_cast<int>(weight.first_row() % tile_rows);
  int unit = step_columns;
  if (transposed) {
    first_step = weight.first_column() / step_columns;
    outputs_before = static_cast<int>(weight.first_column() % step_columns);
    columns_before = rows_before;
  } else {
    const RowCodec& codec = row_codec(weight.format());
    unit = codec.record_columns;
    tiles += weight.first_column() / unit * codec.record_bytes;
    outputs_before = rows_before;
    columns_before = static_cast<int>(weight.first_column() % unit);
  }
  if (x.columns == 0) columns_before = 0;
  tile_count = divide_up(outputs_before + y.columns, tile_rows);
  const std::int64_t covered = round_up(columns_before + x.columns, unit);
  columns_after = static_cast<int>(covered - columns_before - x.columns);
  steps = covered / step_columns;
}

}  // namespace packmul
