#include "matmul/cuts.hpp"

#include <algorithm>

#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

constexpr std::int64_t most_block_rows = 512;
/// Blocks shrink, down to this, until there are enough tasks to share out evenly.
constexpr std::int64_t least_block_rows = 64;
constexpr std::int64_t enough_tasks_a_thread = 8;
/// Sparse kernels group rows within a block, so there the threads must not set its size.
constexpr std::int64_t least_sparse_rows = 128;
constexpr std::int64_t enough_sparse_tasks = 64;
/// Up to this many rows, a sparse product waits for the weights, not for arithmetic.
constexpr std::int64_t few_sparse_rows = 8;
/// Blocks are prepared in batches of about this size, so memory does not grow with the rows.
constexpr std::int64_t batch_bytes = std::int64_t{16} << 20;

std::int64_t choose_block_rows(const Call& call, std::int64_t rows, std::int64_t wanted_blocks,
                               std::int64_t fitting) {
  const std::int64_t least = call.is_sparse ? least_sparse_rows : least_block_rows;
  // Threads wait for each other after each batch, so each batch needs that many.
  if (!call.is_sparse) wanted_blocks *= divide_up(rows, fitting);
  const std::int64_t blocks = std::max(divide_up(rows, std::min(most_block_rows, fitting)),
                                       std::min(wanted_blocks, rows / least));
  std::int64_t size = divide_up(rows, blocks);
  // The sparse kernel gives each row a lane.
  if (call.is_sparse) return std::min({round_up(size, tile_rows), rows, fitting});
  while (size >= many_rows && (rows - 1) % size + 1 < many_rows) ++size;
  return size;
}

}  // namespace

Cuts::Cuts(const Call& call, std::int64_t rows, std::int64_t row_bytes)
    : groups(divide_up(call.tile_count, task_tiles)) {
  const int threads = call.executor.threads();
  const std::int64_t even_tasks = threads > 1 ? enough_tasks_a_thread * threads : 1;
  const std::int64_t tasks = call.is_sparse ? enough_sparse_tasks : even_tasks;
  const std::int64_t fitting =
      std::max<std::int64_t>(1, batch_bytes / std::max<std::int64_t>(row_bytes, line_bytes));
  block_rows = choose_block_rows(call, rows, divide_up(tasks, groups), fitting);
  batch_rows = std::min(rows, std::max<std::int64_t>(1, fitting / block_rows) * block_rows);
  if (call.is_sparse) {
    longest_run = block_rows <= few_sparse_rows ? 4 : 1;
    // Its rows are laid out twice. In batches as small as the threads allow, both stay cached.
    batch_rows = std::min(batch_rows, divide_up(std::max(tasks, even_tasks), groups) * block_rows);
  }
  // Up to a span of outputs: tiles are then read in whole records, and activations less often.
  const std::int64_t blocks = divide_up(batch_rows, block_rows);
  while (call.transposed && task_groups < span_steps / task_steps &&
         blocks * groups >= task_groups * tasks) {
    task_groups *= 2;
  }
}

TaskTiles Cuts::tiles_of(const Call& call, std::int64_t group) const {
  // Few rows wait for memory, so each stream that a kernel reads must run on into the next task.
  // Rows that must not depend on their neighbours all get the same tasks, and so the same energies.
  const bool is_one_stream = call.kernels.stream_tiles == 1 && !call.is_sparse;
  const bool spread = block_rows <= batch_invariant_rows && !is_one_stream;
  const std::int64_t first = spread ? group : group * task_tiles;
  const std::int64_t step = spread ? groups : 1;
  const std::int64_t left = divide_up(call.tile_count - first, step);
  return {first, step, static_cast<int>(std::min<std::int64_t>(task_tiles, left))};
}

}  // namespace packmul
