#pragma once

#include <cstdint>

#include "matmul/call.hpp"
#include "runtime/parallel.hpp"

namespace packmul {

/// How a pass is cut up. Rows form blocks, `task_tiles` tiles of outputs form a group, and a task
/// is a block times some groups. More threads get smaller blocks, but only where all blocks keep
/// `many_rows`, so that no result changes.
struct Cuts {
  Cuts(const Call& call, std::int64_t rows, std::int64_t row_bytes);

  [[nodiscard]] TaskTiles tiles_of(const Call& call, std::int64_t group) const;

  std::int64_t block_rows;
  std::int64_t batch_rows;
  std::int64_t groups;
  std::int64_t task_groups = 1;
  /// A thread takes at most so many tasks at a time. Sparse ones differ in length.
  std::int64_t longest_run = any_run;
};

}  // namespace packmul
