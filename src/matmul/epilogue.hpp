#pragma once

// A product's last stage: a task's sums become the caller's outputs while they are in the cache.

#include <cstdint>

#include "matmul/call.hpp"
#include "matmul/low_rank.hpp"

namespace packmul {

/// What the kernels have summed for a block of rows and a group's tiles.
struct TaskSums {
  float* sums;  // [row][task_outputs]
  TaskTiles tiles;
  int rows;
  const float* gains;  // of each row
  /// The block starts at `first_row` of a batch, which starts at `first_of_batch` of `pass_rows`.
  std::int64_t first_row;
  std::int64_t first_of_batch;
  RowSet pass_rows;
  OutputEnergy* energies;  // for each row, or null
};

/// Scales the sums; adds adapters, delta, bias and residual; and stores them.
void run_epilogue(const Call& call, const LowRankTerm* adapters, const TaskSums& task);

}  // namespace packmul
