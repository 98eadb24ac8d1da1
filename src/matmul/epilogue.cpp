#include "matmul/epilogue.hpp"

#include <algorithm>
#include <array>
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
  call.kernels.finish_block(block);
}

}  // namespace packmul
