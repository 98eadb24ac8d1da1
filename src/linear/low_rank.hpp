#pragma once

#include <cstdint>
#include <functional>

#include "linear/call.hpp"

namespace packmul {

/// The low-rank term of one pass. Rows are projected down while they are prepared, and a task adds
/// the way up to its sums, so that neither x nor y is read again.
class LowRankTerm {
 public:
  /// Gives a row of the batch as a `RowToPrepare` holds it.
  using WidenRow = std::function<float*(std::int64_t row)>;
  using PrepareRow = std::function<void(std::int64_t row, float* values)>;

  LowRankTerm(const Call& call, std::int64_t block_rows, std::int64_t batch_rows);

  /// At most what it keeps for each row of a batch.
  static std::int64_t row_bytes(const Call& call);

  /// Projects the rows of a batch, and hands each to `prepare` once.
  void project(std::int64_t count, const WidenRow& widen, const PrepareRow& prepare) const;

  /// Applies the weight's scale to some tiles of sums, and adds the term. The first sum belongs to
  /// output `origin`. In a pass of many rows, `sums` is the start of a task's.
  void add(float* sums, int tiles, std::int64_t origin, std::int64_t first_row, int rows) const;

 private:
  void pack_down() const;
  void project_tiles(const std::uint8_t* spans, std::int64_t first_row, int rows,
                     std::int64_t first_tile, int tiles) const;

  [[nodiscard]] int columns_in(std::int64_t span) const;
  [[nodiscard]] std::uint8_t* panels_at(std::int64_t first_tile, std::int64_t span) const;
  [[nodiscard]] std::uint8_t* projected_at(std::int64_t row, std::int64_t rank) const;

  const Call& call_;
  ConstMatrix down_;
  ConstMatrix up_;
  std::int64_t block_rows_;
  std::int64_t batch_rows_;
  std::int64_t spans_;
  bool uses_panels_;
  DType type_;
  const PanelKernels& panel_kernels_;
  std::int64_t rank_;  // padded to whole lines

  float* gains_;
  std::uint8_t* down_panels_ = nullptr;  // [tile / task_tiles][span]
  std::uint8_t* projected_;              // [rank / task_outputs][row][task_outputs]
};

}  // namespace packmul
