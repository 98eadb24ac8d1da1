#include "matmul/epilogue.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "runtime/arithmetic.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

using Run = BlockToFinish::Run;

std::int64_t row_of_y(const TaskSums& task, int row) {
  return task.pass_rows[task.first_of_batch + task.first_row + row];
}

/// The delta's product joins the sums, not the bias, so that the check sees what the two cancel.
void add_delta(const ConstMatrix& product, const TaskSums& task, BlockToFinish& block) {
  for (int row = 0; row < task.rows; ++row) {
    const float gain = task.gains[row] * block.scale;
    for (const auto [first, count, column] : std::span(block.runs, block.run_count)) {
      float* sums = task.sums + row * task_outputs + first;
      const auto* added =
          static_cast<const float*>(part_of_row(product, row_of_y(task, row), column, count).data);
      for (int i = 0; i < count; ++i) sums[i] = sums[i] * gain + added[i];
    }
  }
  thread_local Scratch scratch;
  auto* ones = scratch.take<float>(task.rows);
  std::fill_n(ones, task.rows, 1.0F);
  block.gains = ones;
  block.scale = 1;
}

/// The residual joins the bias, so that its size cannot hide the product's error from the check.
void add_residual(const Call& call, const ConstMatrix& residual, const TaskSums& task,
                  BlockToFinish& block) {
  thread_local Scratch scratch;
  auto* biases = scratch.take<float>(task.rows * task_outputs + tile_rows);
  for (int row = 0; row < task.rows; ++row) {
    for (const auto [first, count, column] : std::span(block.runs, block.run_count)) {
      float* own = biases + row * task_outputs + first;
      call.kernels.widen(part_of_row(residual, row_of_y(task, row), column, count), own);
      for (int i = 0; i < count; ++i) own[i] += block.bias[first + i];
    }
  }
  block.bias = biases;
  block.bias_stride = task_outputs;
}

/// Finishes a few rows at a time in place, and hands them over while they are in the L1 cache.
void finish_for_sink(const Call& call, const TaskSums& task, const BlockToFinish& block) {
  std::array<Run, task_tiles> in_place;
  std::ranges::transform(std::span(block.runs, block.run_count), in_place.begin(), [](Run run) {
    return Run{run.first, run.count, run.first};
  });
  BlockToFinish some = block;
  some.runs = in_place.data();
  some.first_row = 0;
  some.row_list = nullptr;
  const bool is_finished =
      task.energies == nullptr && block.scale == 1 && !call.options.bias && !call.options.residual;
  for (int first = 0, rows = 0; first < task.rows; first += rows) {
    const int most = std::min(FinishedRows::most_rows, task.rows - first);
    const std::int64_t first_row = row_of_y(task, first);
    rows = task.pass_rows.list == nullptr ? most : 1;
    while (rows < most && row_of_y(task, first + rows) == first_row + rows) ++rows;
    float* const values = task.sums + first * task_outputs;
    const Matrix y{values, rows, task_outputs};
    some.sums = values;
    some.rows = rows;
    some.gains = block.gains + first;
    some.bias = block.bias + first * block.bias_stride;
    some.y = &y;
    if (task.energies != nullptr) some.energies = task.energies + first;
    if (!is_finished || std::count(some.gains, some.gains + rows, 1.0F) < rows)
      call.kernels.finish_block(some);
    for (const auto [start, count, column] : std::span(block.runs, block.run_count)) {
      call.access.sink->write(
          {values + start, call.access.first_row + first_row, rows, column, count});
    }
  }
  if (call.y.type != DType::Float16 || task.energies == nullptr) return;
  // Noise may have taken an output out of that type's range.
  for (OutputEnergy& energy : std::span(task.energies, task.rows)) {
    if (energy.whole > 65504.0F * 65504.0F) energy.whole = INFINITY;
  }
}

}  // namespace

void run_epilogue(const Call& call, const LowRankTerm* adapters, const TaskSums& task) {
  const TaskTiles& tiles = task.tiles;
  std::array<float, task_outputs + tile_rows> bias{};
  std::array<Run, task_tiles> runs;
  int run_count = 0;
  for (int tile = 0; tile < tiles.count; tile += tiles.run()) {
    if (adapters != nullptr) {
      adapters->add(task.sums + tile * tile_rows, tiles.run(),
                    tiles[tile] * tile_rows - call.outputs_before, task.first_row, task.rows);
    }
    const OutputRange range = call.outputs_of(tiles[tile], tiles.run());
    const int first = tile * tile_rows + range.skipped;
    call.read_bias(range.begin, range.count, &bias[first]);
    runs[run_count++] = {first, range.count, range.begin};
  }
  BlockToFinish block{.sums = task.sums,
                      .rows = task.rows,
                      .gains = task.gains,
                      .scale = adapters != nullptr ? 1 : call.scale,
                      .bias = bias.data(),
                      .bias_stride = 0,
                      .runs = runs.data(),
                      .run_count = run_count,
                      .y = &call.y,
                      .first_row = task.first_of_batch + task.first_row,
                      .row_list = task.pass_rows.list,
                      .energies = task.energies};
  if (call.delta_product) add_delta(*call.delta_product, task, block);
  if (call.options.residual) add_residual(call, *call.options.residual, task, block);
  if (call.access.sink != nullptr) return finish_for_sink(call, task, block);
  call.kernels.finish_block(block);
}

}  // namespace packmul
