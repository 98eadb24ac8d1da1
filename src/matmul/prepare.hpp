#pragma once

// A product's first stage: rows of the caller's input become what the kernels take.

#include <algorithm>
#include <cstdint>
#include <span>

#include "matmul/call.hpp"
#include "matmul/noise.hpp"
#include "matmul/outliers.hpp"
#include "matmul/sparse.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {

/// How a pass over so many rows wants each of them. Int8 needs the weight's profile.
struct RowForm {
  RowForm(const Call& call, Arithmetic arithmetic, std::int64_t rows, const Profile* profile);

  Arithmetic arithmetic;
  SparseMethod method;
  Rounding rounding;
  std::int64_t spans;
  std::int64_t span_bytes;
  std::int64_t row_bytes;
};

/// A batch of `count` prepared rows, in blocks that each lie as a Task's activations do.
struct PreparedRows {
  /// `memory` is aligned to a line, and has the bytes that `size` asks for.
  PreparedRows(const RowForm& form, const Cuts& cuts, std::uint8_t* memory);
  static std::int64_t size(const RowForm& form, const Cuts& cuts);

  [[nodiscard]] std::int64_t blocks() const { return divide_up(count, block_rows); }
  [[nodiscard]] int rows_in(std::int64_t block) const {
    return static_cast<int>(std::min(block_rows, count - block * block_rows));
  }
  [[nodiscard]] std::uint8_t* spans_of(std::int64_t block) const {
    return spans + block * block_rows * form.row_bytes;
  }
  [[nodiscard]] void* first_span(std::int64_t row) const {
    return spans_of(row / block_rows) + row % block_rows * form.span_bytes;
  }
  /// From one span of the row to the next, in spans.
  [[nodiscard]] int span_stride(std::int64_t row) const { return rows_in(row / block_rows); }

  RowForm form;
  std::int64_t block_rows;
  std::int64_t count = 0;
  std::uint8_t* spans;
  float* gains;
  float* steps;                                    // of each row's dither
  const BatchOutliers::Block* outliers = nullptr;  // of each block
};

/// Fills `PreparedRows`, batch after batch. Any threads may prepare different rows at once.
class Preparer {
 public:
  /// It notes each row's rounding in `noises`: one for each weight that will check its result.
  Preparer(const Call& call, RowSet rows, const Cuts& cuts, PreparedRows& batch,
           std::span<RoundingNoise* const> noises);

  /// The batch has `count` of the rows, from `first` on.
  void start_batch(std::int64_t first, std::int64_t count);

  /// A row of the batch in float32, ordered and scaled for the tiles, in this thread's memory.
  [[nodiscard]] float* widen(std::int64_t row) const;
  /// Takes what `widen` gave, and overwrites it.
  void prepare(std::int64_t row, float* values) const;
  /// Roughly, for both.
  [[nodiscard]] std::int64_t row_cycles() const { return columns_ / 2 + 100; }

  /// To be collected, once a block's rows are prepared.
  [[nodiscard]] const BatchOutliers& outliers() const { return outliers_; }

 private:
  void round_to_int8(std::int64_t row, RowToPrepare& job) const;

  const Call& call_;
  RowSet rows_;
  PreparedRows& batch_;
  std::span<RoundingNoise* const> noises_;
  std::int64_t columns_;
  BatchOutliers outliers_;
  const float* factors_ = nullptr;  // for each column
  std::int64_t first_ = 0;
};

/// What each working thread keeps: a row while it prepares, a task's sums while it multiplies.
float* workspace(std::int64_t count);

}  // namespace packmul
