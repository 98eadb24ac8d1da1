// The first factor is laid out once, in blocks of rows. A task takes one block and `task_outputs`
// columns of the second, which it decodes a span at a time.

#include <algorithm>
#include <array>
#include <cmath>

#include "operands/blocks.hpp"
#include "operands/plan.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

constexpr int block_rows = 512;
constexpr int rows_ahead = 8;
constexpr std::int64_t batch_bytes = 16 << 20;

struct Sizes {
  std::int64_t outputs;
  std::int64_t depth;
};

Side side_of(const ProductFactor& factor, bool depth_in_rows) {
  Side side{.operand = {},
            .floats = {},
            .depth_in_rows = depth_in_rows != factor.transposed,
            .applies_scales = true,
            .unit = 1};
  if (const auto* operand = std::get_if<Operand>(&factor.matrix)) {
    side.operand = checked("multiply", *operand);
    return side;
  }
  side.floats = std::get<ConstMatrix>(factor.matrix);
  if (side.floats.row_stride == 1 && side.floats.column_stride != 1) {
    side.floats = transposed(side.floats);
    side.depth_in_rows = !side.depth_in_rows;
  }
  side.operand.rows = side.floats.rows;
  side.operand.columns = side.floats.columns;
  return side;
}

Sizes sizes_of(const Side& side) {
  const Operand& stored = side.operand;
  return side.depth_in_rows ? Sizes{stored.columns, stored.rows}
                            : Sizes{stored.rows, stored.columns};
}

/// The scales that `count` outputs have at some depth.
void read_scales(const Side& side, std::int64_t first, int count, std::int64_t depth,
                 float* scales) {
  const Operand& operand = side.operand;
  const std::int64_t stride = scale_columns(operand);
  const std::int64_t shared = side.depth_in_rows ? operand.block_columns : operand.block_rows;
  const std::int64_t origin =
      side.depth_in_rows ? depth / operand.block_rows * stride : depth / operand.block_columns;
  std::int64_t block = first / shared;
  for (int done = 0; done < count; ++block) {
    const auto end = static_cast<int>(std::min<std::int64_t>((block + 1) * shared - first, count));
    const float scale = scale_at(operand, origin + block * (side.depth_in_rows ? 1 : stride));
    for (; done < end; ++done) scales[done] = scale;
  }
}

/// Each block decodes the second factor again, so blocks shrink only if threads would lack tasks.
int block_height(const Matrix& y, const Executor& executor) {
  const std::int64_t strips = divide_up(y.columns, task_outputs);
  const std::int64_t blocks =
      std::max(divide_up(y.rows, block_rows), divide_up(executor.threads(), strips));
  return static_cast<int>(round_up(divide_up(y.rows, blocks), task_outputs));
}

class OperandProduct {
 public:
  OperandProduct(const ProductPlan& plan, std::int64_t depth, const Matrix& y,
                 const ProductOptions& options, const Executor& executor)
      : plan_(plan),
        y_(y),
        options_(options),
        kernels_(options.backend.kernels()),
        depth_(depth),
        spans_(divide_up(depth, plan.span_depth)),
        height_(block_height(y, executor)),
        span_bytes_(std::int64_t{height_} * plan.arithmetic->span_bytes) {}

  void run(const Executor& executor) const {
    const std::int64_t blocks = divide_up(y_.rows, height_);
    const std::int64_t block_bytes = std::max<std::int64_t>(spans_ * span_bytes_, 1);
    const std::int64_t at_once = std::clamp<std::int64_t>(batch_bytes / block_bytes, 1, blocks);
    const std::int64_t parts = height_ / task_outputs;
    const std::int64_t strips = divide_up(y_.columns, task_outputs);
    thread_local Scratch scratch;
    auto* prepared = scratch.take<std::uint8_t>(at_once * block_bytes);
    for (std::int64_t first = 0; first < blocks; first += at_once) {
      const std::int64_t count = std::min(at_once, blocks - first);
      parallel_for(
          executor, count * spans_ * parts, task_outputs * span_columns, [&](std::int64_t i) {
            const std::int64_t block = i / parts / spans_;
            prepare((first + block) * height_ + i % parts * task_outputs, i / parts % spans_,
                    prepared + i * task_outputs * plan_.arithmetic->span_bytes);
          });
      parallel_for(executor, count * strips, (depth_ + 1) * height_ * 2, [&](std::int64_t i) {
        multiply(prepared + i / strips * block_bytes, (first + i / strips) * height_,
                 i % strips * task_outputs);
      });
    }
  }

 private:
  [[nodiscard]] SidePart part(const Side& side, std::int64_t first, std::int64_t end,
                              std::int64_t span) const {
    const std::int64_t depth = span * plan_.span_depth;
    return {&side, first, static_cast<int>(std::min<std::int64_t>(task_outputs, end - first)),
            depth, static_cast<int>(std::min<std::int64_t>(plan_.span_depth, depth_ - depth))};
  }

  void prepare(std::int64_t first_row, std::int64_t span, void* to) const {
    if (first_row < y_.rows) plan_.arithmetic->prepare(part(plan_.a, first_row, y_.rows, span), to);
  }

  void multiply(const std::uint8_t* prepared, std::int64_t first_row,
                std::int64_t first_column) const {
    const auto rows = static_cast<int>(std::min<std::int64_t>(height_, y_.rows - first_row));
    const auto columns =
        static_cast<int>(std::min<std::int64_t>(task_outputs, y_.columns - first_column));
    const bool scales_after = plan_.scales_a_after || plan_.scales_b_after;
    const std::int64_t size = std::int64_t{rows} * task_outputs;
    thread_local Scratch scratch;
    auto* sums = scratch.take<float>(2 * size + tile_rows);
    float* totals = scales_after ? sums + size : sums;
    std::fill(sums, totals + size, 0.0F);

    for (std::int64_t span = 0; span < spans_; ++span) {
      const SidePart own = part(plan_.b, first_column, y_.columns, span);
      plan_.arithmetic->multiply(own, prepared + span * span_bytes_, rows, sums, kernels_.use_amx);
      const std::int64_t end = own.first_depth + own.depth;
      if (!scales_after || (end < depth_ && end % plan_.run_depth != 0)) continue;
      std::array<float, block_rows> of_rows;
      std::array<float, task_outputs> of_columns;
      of_rows.fill(1);
      of_columns.fill(1);
      if (plan_.scales_a_after) read_scales(plan_.a, first_row, rows, end - 1, of_rows.data());
      if (plan_.scales_b_after)
        read_scales(plan_.b, first_column, columns, end - 1, of_columns.data());
      kernels_.operands->add_scaled(sums, rows, of_rows.data(), of_columns.data(), totals);
    }

    float gain = plan_.gain_a * plan_.gain_b;
    if (!std::isnormal(gain)) {
      for (std::int64_t i = 0; i < size; ++i) totals[i] *= plan_.gain_b;
      gain = plan_.gain_a;
    }
    std::array<float, task_outputs + tile_rows> bias{};
    if (options_.bias) kernels_.widen(part_of(*options_.bias, first_column, columns), bias.data());
    for (int row = 0; row < rows; ++row) {
      if (row + rows_ahead < rows) prefetch_outputs(first_row + row + rows_ahead, first_column);
      kernels_.finish(
          totals + row * task_outputs, gain, bias.data(),
          {address_of(y_, first_row + row, first_column), columns, y_.type, y_.column_stride});
    }
  }

  /// No hardware foresees a short piece of each row.
  void prefetch_outputs(std::int64_t row, std::int64_t first_column) const {
    const std::int64_t end = std::min(first_column + task_outputs, y_.columns);
    for (std::int64_t column = first_column; column < end; column += tile_rows)
      __builtin_prefetch(address_of(y_, row, column), 1);
  }

  const ProductPlan& plan_;
  const Matrix& y_;
  const ProductOptions& options_;
  const BackendKernels& kernels_;
  std::int64_t depth_;
  std::int64_t spans_;
  int height_;  // of a block
  std::int64_t span_bytes_;
};

}  // namespace

void multiply(const ProductFactor& a, const ProductFactor& b, Matrix y,
              const ProductOptions& options, const Executor& executor) {
  const Side first = side_of(a, false);
  const Side second = side_of(b, true);
  const auto [rows, depth] = sizes_of(first);
  const auto [columns, other_depth] = sizes_of(second);
  if (depth != other_depth || std::min({rows, depth, columns}) < 0)
    fail("multiply: ", rows, " x ", depth, " and ", other_depth, " x ", columns, " do not fit.");
  if (y.rows != rows || y.columns != columns) {
    fail("multiply: the output must be ", rows, " x ", columns, ", not ", y.rows, " x ", y.columns,
         ".");
  }
  if (options.bias && options.bias->size != columns)
    fail("multiply: the bias has ", options.bias->size, " values, not ", columns, ".");
  if (rows == 0 || columns == 0) return;
  if (y.column_stride == 1 && y.row_stride == columns)
    prefer_huge_pages(y.data, rows * columns * size_of(y.type));
  const ProductPlan plan = plan_product(first, second, depth, options.backend.kernels());
  OperandProduct(plan, depth, y, options, executor).run(executor);
}

}  // namespace packmul
