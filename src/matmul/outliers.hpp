#pragma once

#include <cstdint>
#include <span>

#include "kernels/interface.hpp"
#include "packmul/executor.hpp"

namespace packmul {

/// What the guard finds in a batch of rows. Its memory belongs to the calling thread.
class BatchOutliers {
 public:
  struct Block {
    std::span<const Outlier> outliers;
    bool all_refused = false;
  };

  /// Only a `guarded` pass has room for any.
  BatchOutliers(bool guarded, std::int64_t columns, std::int64_t block_rows,
                std::int64_t batch_rows);

  [[nodiscard]] int room() const { return room_; }
  [[nodiscard]] Outlier* place_for(std::int64_t row) const { return unsorted_ + row * room_; }
  /// -1 refuses the row.
  void set_count(std::int64_t row, int count) const { counts_[row] = count; }
  [[nodiscard]] std::span<const Outlier> of_row(std::int64_t row) const;

  /// Gathers the first `count` rows into blocks.
  void collect(std::int64_t count, const Executor& executor) const;
  /// Gathers one block of so many rows, for tasks that this thread runs before its next call.
  void collect_here(std::int64_t block, int rows) const;
  [[nodiscard]] const Block& block(std::int64_t index) const { return blocks_[index]; }

 private:
  /// Notes a block's size, and where its outliers will lie.
  void place(std::int64_t block, int rows, const Outlier* start) const;
  void sort(std::int64_t first, int rows, Outlier* sorted) const;

  std::int64_t columns_;
  std::int64_t block_rows_;
  int room_;
  int* counts_;
  Outlier* unsorted_;
  Block* blocks_;
};

}  // namespace packmul
