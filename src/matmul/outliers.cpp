#include "matmul/outliers.hpp"

#include <algorithm>
#include <numeric>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

struct Memory {
  Scratch counts;
  Scratch unsorted;
  Scratch blocks;
  Scratch sorted;
  Scratch column_starts;
};

Memory& memory() {
  thread_local Memory kept;
  return kept;
}

}  // namespace

BatchOutliers::BatchOutliers(bool guarded, std::int64_t columns, std::int64_t block_rows,
                             std::int64_t batch_rows)
    : columns_(columns),
      block_rows_(block_rows),
      // Past this many outliers, a row is quicker in float.
      room_(guarded ? static_cast<int>(columns / 16 + 8) : 0) {
  Memory& kept = memory();
  counts_ = kept.counts.take<int>(batch_rows);
  unsorted_ = kept.unsorted.take<Outlier>(batch_rows * room_);
  blocks_ = kept.blocks.take<Block>(divide_up(batch_rows, block_rows));
}

std::span<const Outlier> BatchOutliers::of_row(std::int64_t row) const {
  return {place_for(row), static_cast<std::size_t>(std::max(0, counts_[row]))};
}

void BatchOutliers::collect(std::int64_t count, const Executor& executor) const {
  std::int64_t total = 0;
  for (std::int64_t row = 0; row < count; ++row) total += std::max(0, counts_[row]);
  auto* const sorted = memory().sorted.take<Outlier>(total);
  const std::int64_t blocks = divide_up(count, block_rows_);
  const auto rows_in = [&](std::int64_t block) {
    return static_cast<int>(std::min(block_rows_, count - block * block_rows_));
  };
  const Outlier* next = sorted;
  for (std::int64_t block = 0; block < blocks; ++block) {
    place(block, rows_in(block), next);
    next += blocks_[block].outliers.size();
  }
  if (total == 0) return;
  parallel_for(executor, blocks, 2 * columns_ + 8 * total / blocks, [&](std::int64_t block) {
    sort(block * block_rows_, rows_in(block), sorted + (blocks_[block].outliers.data() - sorted));
  });
}

void BatchOutliers::collect_here(std::int64_t block, int rows) const {
  auto* const sorted = memory().sorted.take<Outlier>(std::int64_t{rows} * room_);
  place(block, rows, sorted);
  if (!blocks_[block].outliers.empty()) sort(block * block_rows_, rows, sorted);
}

void BatchOutliers::place(std::int64_t block, int rows, const Outlier* start) const {
  std::size_t found = 0;
  bool all_refused = true;
  for (const int in_row : std::span(counts_ + block * block_rows_, rows)) {
    found += std::max(0, in_row);
    all_refused = all_refused && in_row < 0;
  }
  blocks_[block] = {{start, found}, all_refused};
}

/// By column, so that rows share the decoding of weights.
void BatchOutliers::sort(std::int64_t first, int rows, Outlier* sorted) const {
  if (rows == 1) {
    std::ranges::copy(of_row(first), sorted);
    return;
  }
  auto* starts = memory().column_starts.take<std::uint32_t>(columns_ + 1);
  std::fill_n(starts, columns_ + 1, 0);
  for (int row = 0; row < rows; ++row) {
    for (const Outlier& outlier : of_row(first + row)) ++starts[outlier.column + 1];
  }
  std::partial_sum(starts, starts + columns_ + 1, starts);
  for (int row = 0; row < rows; ++row) {
    for (const Outlier& outlier : of_row(first + row)) {
      sorted[starts[outlier.column]++] = {row, outlier.column, outlier.value};
    }
  }
}

}  // namespace packmul
