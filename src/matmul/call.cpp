#include "matmul/call.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/processor.hpp"
#include "tiles/grouped_rows.hpp"
#include "tiles/row_codec.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

double fill_of(const Weight& weight) {
  const std::int64_t values = round_up(weight.stored_rows(), tile_rows) * weight.stored_columns();
  return static_cast<double>(weight.tiles().size()) / static_cast<double>(values + 1);
}

/// Fills in how alike the errors are of weights that are rounded again.
void describe_groups(Format format, Rounding& rounding) {
  // A codebook's entries use few levels, under a scale for each step or half of one.
  const bool is_codebook = format.group_values() == 0 && !format.has_row_scales();
  const int group = is_codebook ? step_columns : std::max(format.group_values(), 1);
  const int levels = is_codebook ? 4 : 1 << format.code_bits();
  rounding.scale_group =
      static_cast<int>(std::bit_floor<unsigned>(std::clamp(group, tile_rows, span_columns)));
  // Middle codes are the most common. A group may reach over several spans, though seldom far.
  const float share =
      std::min(static_cast<float>(group) / static_cast<float>(rounding.scale_group), 4.0F);
  rounding.same_code_chance = 1.5F * share / static_cast<float>(levels);
}

}  // namespace

void check_sizes(const char* operation, const ConstMatrix& x, const Weight& weight, bool transposed,
                 const Matrix& y, const LinearOptions& options) {
  check_is_matrix(operation, weight);
  const std::int64_t inputs = transposed ? weight.rows() : weight.columns();
  const std::int64_t outputs = transposed ? weight.columns() : weight.rows();
  if (x.rows < 0 || x.columns != inputs) {
    fail(operation, ": the input is ", x.rows, " x ", x.columns, ", but a ", weight.rows(), " x ",
         weight.columns(), " weight takes rows of ", inputs, " values.");
  }
  if (y.rows != x.rows || y.columns != outputs) {
    fail(operation, ": the output must be ", x.rows, " x ", outputs, ", not ", y.rows, " x ",
         y.columns, ".");
  }
  if (options.bias && options.bias->size != outputs) {
    fail(operation, ": the bias has ", options.bias->size, " values, but the weight has ", outputs,
         transposed ? " columns." : " rows.");
  }
  if (options.input_scale && options.input_scale->size != inputs) {
    fail(operation, ": the input scale has ", options.input_scale->size,
         " values, but a row of the input has ", inputs, ".");
  }
  if (options.low_rank) check_low_rank(operation, weight, *options.low_rank);
  if (const auto& it = options.residual; it && (it->rows != y.rows || it->columns != outputs)) {
    fail(operation, ": the residual must be ", y.rows, " x ", outputs, ", not ", it->rows, " x ",
         it->columns, ".");
  }
  if (weight.additions() != nullptr && (options.low_rank || options.input_scale)) {
    fail(operation,
         ": a weight with additions takes no low-rank term or input scale as an option. "
         "Give them to with().");
  }
}

Call::Call(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
           const LinearOptions& options, const Executor& executor)
    : x(x),
      y(y),
      options(options),
      executor(executor),
      kernels(options.backend.kernels()),
      format_kernels(kernels.formats[weight.format().index()]),
      rounding(format_kernels.rounding),
      low_rank(options.low_rank && options.low_rank->gains.size > 0 ? &*options.low_rank : nullptr),
      inputs(transposed ? weight.rows() : weight.columns()),
      transposed(transposed),
      is_sparse(weight.format().is_sparse()),
      has_row_scales(weight.format().has_row_scales()),
      fill(is_sparse ? fill_of(weight) : 1),
      scale(weight.scale()),
      heads(weight.tiles().data() + weight.first_row() / tile_rows * weight.tile_stride()),
      tiles(heads + head_bytes(weight.format(), weight.stored_columns())),
      tile_stride(weight.tile_stride()) {
  const auto rows_before = static_cast<int>(weight.first_row() % tile_rows);
  const bool is_grouped = weight.format().is_grouped();
  if (is_grouped) {
    grouped = grouped_head(weight.format(), weight.stored_columns());
    const int run = std::gcd(rounding.group, weight.format().group_values());
    rounding.group = rounding.group > 0 && run >= step_columns ? run : 0;
  }
  describe_groups(weight.format(), rounding);
  // Few rows meet no panels.
  if (x.rows <= batch_invariant_rows && rounding.level_error == 0) rounding.same_code_chance = 0;
  int unit = step_columns;
  if (transposed) {
    first_step = weight.first_column() / step_columns;
    outputs_before = static_cast<int>(weight.first_column() % step_columns);
    columns_before = rows_before;
  } else {
    const RowCodec& codec = row_codec(weight.format());
    unit = std::max(codec.record_columns, is_grouped ? rounding.group : 0);
    outputs_before = rows_before;
    columns_before = static_cast<int>(weight.first_column() % unit);
    const std::int64_t start = weight.first_column() - columns_before;
    tiles += start / codec.record_columns * codec.record_bytes;
    first_step = start / step_columns;
  }
  if (inputs == 0) columns_before = 0;
  tile_count = divide_up(outputs_before + y.columns, tile_rows);
  std::int64_t covered = round_up(columns_before + inputs, unit);
  if (!transposed) {  // a row's last chunk or run may be short
    const std::int64_t start = weight.first_column() - columns_before;
    covered = std::min(covered, round_up(weight.stored_columns() - start, step_columns));
  }
  columns_after = static_cast<int>(covered - columns_before - inputs);
  steps = covered / step_columns;
}

Task Call::task(const TaskTiles& some, const void* activations, int rows, float* sums) const {
  return {.tiles = tiles + some.first * tile_stride,
          .tile_stride = some.step * tile_stride,
          .tile_count = some.count,
          .steps = steps,
          .columns_before = columns_before,
          .columns_after = columns_after,
          .activations = activations,
          .rows = rows,
          .sums = sums,
          .use_amx = kernels.use_amx,
          .use_i8mm = kernels.use_i8mm,
          .use_vbmi = this_processor().avx512_vbmi,
          .head = grouped,
          .stored_column = static_cast<unsigned>(first_step * step_columns)};
}

TransposedTask Call::transposed_task(std::int64_t step, std::int64_t step_count,
                                     const void* activations, int rows, float* sums) const {
  const std::int64_t left = divide_up(tile_count * tile_rows, step_columns) - step;
  return {.decode = format_kernels.decode_step,
          .tiles = tiles,
          .tile_stride = tile_stride,
          .first_row = columns_before,
          .end_row = steps * step_columns - columns_after,
          .first_step = first_step + step,
          .steps = static_cast<int>(std::min(step_count, left)),
          .activations = activations,
          .rows = rows,
          .sums = sums,
          .use_amx = kernels.use_amx,
          .head = grouped};
}

void Call::read_bias(std::int64_t begin, int count, float* values) const {
  if (options.bias) kernels.widen(part_of(*options.bias, begin, count), values);
}

}  // namespace packmul
