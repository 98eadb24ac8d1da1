// One pass over the weight in one arithmetic: prepares the rows, then shares out tasks.
//
// Rows form blocks, and a task is a block times a few tiles. How they are cut depends on the shapes
// alone, never on the threads, because a block's size picks its kernel.

#include "linear/pass.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "tiles/row_codec.hpp"

namespace packmul {
namespace {

constexpr int most_streaming_rows = 8;
constexpr std::int64_t most_block_rows = 512;
/// Blocks shrink, down to this, until there are enough tasks to share out evenly.
constexpr std::int64_t least_block_rows = 128;
constexpr std::int64_t enough_tasks = 32;
/// Blocks are prepared in batches of about this size, so memory does not grow with the rows.
constexpr std::int64_t batch_bytes = std::int64_t{16} << 20;

struct RowState {
  float gain = 1;
  int outliers = 0;  // -1 if refused
};

struct BlockState {
  std::span<const Outlier> outliers;
  bool all_refused = false;
};

/// What the calling thread keeps between calls.
struct Memory {
  Scratch spans;
  Scratch rows;
  Scratch blocks;
  Scratch row_outliers;
  Scratch sorted_outliers;
  Scratch column_starts;
};

/// What each working thread keeps: a row while it prepares, a task's sums while it multiplies.
float* workspace(std::int64_t count) {
  thread_local Scratch scratch;
  return scratch.take<float>(count);
}

std::int64_t span_bytes(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::Int8) return sizeof(Int8Span);
  return span_columns *
         size_of(arithmetic == Arithmetic::Float32 ? DType::Float32 : DType::BFloat16);
}

class Pass {
 public:
  Pass(const Call& call, Arithmetic arithmetic, RowSet rows)
      : call_(call),
        arithmetic_(arithmetic),
        rows_(rows),
        columns_(call.steps * step_columns),
        spans_(divide_up(call.steps, span_steps)),
        row_bytes_(spans_ * span_bytes(arithmetic)),
        tile_groups_(divide_up(call.tile_count, task_tiles)),
        // Past this many outliers, a row is quicker in float.
        outlier_room_(arithmetic == Arithmetic::Int8 ? static_cast<int>(columns_ / 16 + 8) : 0) {
    const std::int64_t fitting =
        std::max<std::int64_t>(1, batch_bytes / std::max<std::int64_t>(row_bytes_, line_bytes));
    const std::int64_t wanted = std::clamp(rows.count / divide_up(enough_tasks, tile_groups_),
                                           least_block_rows, most_block_rows);
    block_rows_ = divide_up(rows.count, divide_up(rows.count, std::min(wanted, fitting)));
    batch_rows_ = std::min(rows.count, fitting / block_rows_ * block_rows_);

    thread_local Memory memory;
    memory_ = &memory;
    prepared_ = memory.spans.take<std::uint8_t>(batch_rows_ * row_bytes_ +
                                                slack_spans * span_bytes(arithmetic));
    row_states_ = memory.rows.take<RowState>(batch_rows_);
    block_states_ = memory.blocks.take<BlockState>(divide_up(batch_rows_, block_rows_));
    row_outliers_ = memory.row_outliers.take<Outlier>(batch_rows_ * outlier_room_);
  }

  std::vector<std::int64_t> run() {
    // Rough cycles, to judge whether a job is worth threads.
    const std::int64_t row_cycles = columns_ / 2 + 100;
    const std::int64_t step_cycles = (arithmetic_ == Arithmetic::Int8 ? 8 : 32) * (block_rows_ + 2);
    const std::int64_t task_cycles = task_tiles * step_cycles * (call_.steps + 1);

    std::vector<std::int64_t> refused;
    for (first_ = 0; first_ < rows_.count; first_ += batch_rows_) {
      count_ = std::min(batch_rows_, rows_.count - first_);
      parallel_for(call_.executor, count_, row_cycles, [&](std::int64_t row) { prepare(row); });
      collect(refused);
      parallel_for(call_.executor, divide_up(count_, block_rows_) * tile_groups_, task_cycles,
                   [&](std::int64_t task) { multiply(task / tile_groups_, task % tile_groups_); });
    }
    return refused;
  }

 private:
  [[nodiscard]] int rows_in(std::int64_t block) const {
    return static_cast<int>(std::min(block_rows_, count_ - block * block_rows_));
  }

  [[nodiscard]] std::uint8_t* spans_of(std::int64_t block) const {
    return prepared_ + block * block_rows_ * row_bytes_;
  }

  void prepare(std::int64_t row) const {
    const BackendKernels& kernels = call_.kernels;
    float* values = workspace(columns_ + spans_ * tile_rows);
    std::fill_n(values, call_.columns_before, 0.0F);
    kernels.widen(part_of_row(call_.x, rows_[first_ + row], 0, call_.x.columns),
                  values + call_.columns_before);
    std::fill_n(values + columns_ - call_.columns_after, call_.columns_after, 0.0F);

    const std::int64_t block = row / block_rows_;
    const RowToPrepare job{values, call_.steps,
                           spans_of(block) + row % block_rows_ * span_bytes(arithmetic_),
                           rows_in(block)};
    RowState& state = row_states_[row] = {};
    if (arithmetic_ == Arithmetic::Int8) {
      state.outliers = kernels.prepare_int8(job, call_.format_kernels.rounding,
                                            row_outliers_ + row * outlier_room_, outlier_room_);
    } else {
      state.gain = (arithmetic_ == Arithmetic::Float32 ? kernels.prepare_floats
                                                       : kernels.prepare_bfloats)(job);
    }
  }

  [[nodiscard]] std::span<const Outlier> outliers_of(std::int64_t row) const {
    return {row_outliers_ + row * outlier_room_,
            static_cast<std::size_t>(std::max(0, row_states_[row].outliers))};
  }

  /// Gathers what the guard found in each row.
  void collect(std::vector<std::int64_t>& refused) const {
    std::int64_t total = 0;
    for (std::int64_t row = 0; row < count_; ++row) total += std::ssize(outliers_of(row));
    auto* sorted = memory_->sorted_outliers.take<Outlier>(total);
    for (std::int64_t block = 0; block * block_rows_ < count_; ++block) {
      const std::int64_t first = block * block_rows_;
      const std::size_t refused_before = refused.size();
      for (std::int64_t row = first; row < first + rows_in(block); ++row) {
        if (row_states_[row].outliers < 0) refused.push_back(rows_[first_ + row]);
      }
      const std::size_t found = total == 0 ? 0 : sort_outliers(first, rows_in(block), sorted);
      block_states_[block] = {
          {sorted, found},
          refused.size() - refused_before == static_cast<std::size_t>(rows_in(block))};
      sorted += found;
    }
  }

  /// By column, so that rows share the decoding of weights. Returns their number.
  std::size_t sort_outliers(std::int64_t first, int rows, Outlier* sorted) const {
    if (rows == 1) return std::ranges::copy(outliers_of(first), sorted).out - sorted;
    auto* starts = memory_->column_starts.take<std::uint32_t>(columns_ + 1);
    std::fill_n(starts, columns_ + 1, 0);
    for (int row = 0; row < rows; ++row) {
      for (const Outlier& outlier : outliers_of(first + row)) ++starts[outlier.column + 1];
    }
    std::partial_sum(starts, starts + columns_ + 1, starts);
    for (int row = 0; row < rows; ++row) {
      for (const Outlier& outlier : outliers_of(first + row)) {
        sorted[starts[outlier.column]++] = {row, outlier.column, outlier.value};
      }
    }
    return starts[columns_];
  }

  void multiply(std::int64_t block, std::int64_t tile_group) const {
    const BlockState& state = block_states_[block];
    if (state.all_refused) return;
    const int rows = rows_in(block);
    // Few rows wait for memory. Tiles from far apart let each stream run on into the next task.
    const bool spread = rows <= most_streaming_rows;
    const std::int64_t first_tile = spread ? tile_group : tile_group * task_tiles;
    const std::int64_t tile_step = spread ? tile_groups_ : 1;
    const std::int64_t tiles_left = divide_up(call_.tile_count - first_tile, tile_step);
    const std::int64_t sum_count = std::int64_t{rows} * task_outputs + tile_rows;
    const Task task{
        .tiles = call_.tiles + first_tile * call_.tile_stride,
        .tile_stride = tile_step * call_.tile_stride,
        .tile_count = static_cast<int>(std::min<std::int64_t>(task_tiles, tiles_left)),
        .steps = call_.steps,
        .columns_before = call_.columns_before,
        .columns_after = call_.columns_after,
        .activations = spans_of(block),
        .rows = rows,
        .sums = workspace(sum_count),
        .use_amx = call_.kernels.use_amx,
    };
    std::fill_n(task.sums, sum_count, 0.0F);
    const FormatKernels& kernels = call_.format_kernels;
    switch (arithmetic_) {
      case Arithmetic::Int8:
        kernels.multiply_int8(task);
        if (!state.outliers.empty())
          kernels.add_outliers(task, state.outliers.data(), std::ssize(state.outliers));
        break;
      case Arithmetic::BFloat16:
        kernels.multiply_bfloats(task);
        break;
      case Arithmetic::Float32:
        kernels.multiply_floats(task);
        break;
    }
    const int run = spread ? 1 : task_tiles;
    for (int tile = 0; tile < task.tile_count; tile += run) {
      const std::int64_t origin = (first_tile + tile * tile_step) * tile_rows - call_.rows_before;
      store(task.sums + tile * tile_rows, run * tile_rows, block, origin);
    }
  }

  /// Stores `width` sums of each row. The first belongs to column `origin`, which may be negative.
  void store(const float* sums, int width, std::int64_t block, std::int64_t origin) const {
    const Matrix& y = call_.y;
    const std::int64_t first_row = block * block_rows_;
    const std::int64_t begin = std::max<std::int64_t>(origin, 0);
    const auto count = static_cast<int>(std::min(y.columns, origin + width) - begin);
    std::array<float, task_outputs> bias{};
    if (const auto& given = call_.options.bias) {
      const ConstMatrix as_row{given->data, 1, given->size, given->type, 0, given->stride};
      call_.kernels.widen(part_of_row(as_row, 0, begin, count), bias.data());
    }
    for (std::int64_t row = 0; row < rows_in(block); ++row) {
      const Outputs outputs{address_of(y, rows_[first_ + first_row + row], begin), count, y.type,
                            y.column_stride};
      call_.kernels.finish(sums + row * task_outputs + (begin - origin),
                           row_states_[first_row + row].gain * call_.scale, bias.data(), outputs);
    }
  }

  const Call& call_;
  Arithmetic arithmetic_;
  RowSet rows_;
  std::int64_t columns_;
  std::int64_t spans_;
  std::int64_t row_bytes_;
  std::int64_t tile_groups_;
  int outlier_room_;
  std::int64_t block_rows_;
  std::int64_t batch_rows_;

  Memory* memory_;
  std::uint8_t* prepared_;
  RowState* row_states_;
  BlockState* block_states_;
  Outlier* row_outliers_;

  // The present batch.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace

Call::Call(const ConstMatrix& x, const Weight& weight, const Matrix& y,
           const LinearOptions& options, const Executor& executor)
    : x(x),
      y(y),
      options(options),
      executor(executor),
      kernels(options.backend.kernels()),
      format_kernels(kernels.formats[weight.format().index()]),
      scale(weight.scale()),
      tile_stride(weight.tile_stride()),
      rows_before(static_cast<int>(weight.first_row() % tile_rows)),
      tile_count(divide_up(rows_before + weight.rows(), tile_rows)) {
  const RowCodec& codec = row_codec(weight.format());
  tiles = weight.tiles().data() + weight.first_row() / tile_rows * tile_stride +
          weight.first_column() / codec.record_columns * codec.record_bytes;
  columns_before =
      x.columns == 0 ? 0 : static_cast<int>(weight.first_column() % codec.record_columns);
  const std::int64_t covered = round_up(columns_before + x.columns, codec.record_columns);
  columns_after = static_cast<int>(covered - columns_before - x.columns);
  steps = covered / step_columns;
}

std::vector<std::int64_t> run_pass(const Call& call, Arithmetic arithmetic, RowSet rows) {
  return Pass(call, arithmetic, rows).run();
}

}  // namespace packmul
