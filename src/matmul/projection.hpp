#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "matmul/factors.hpp"

namespace packmul {

/// What the guard took out of a row, and the size of what it left.
struct Stripped {
  std::span<const Outlier> outliers;
  float reach = 0;
};

/// The first product of a low-rank term: `x * down^T`, times a gain for each rank. It runs while
/// the pass prepares the rows, so that x is read once.
class Projection {
 public:
  /// Gives a row of the batch as a `RowToPrepare` holds it.
  using WidenRow = std::function<float*(std::int64_t row)>;
  using PrepareRow = std::function<Stripped(std::int64_t row, float* values)>;

  /// `gains` has `factors.rank` values.
  Projection(const Call& call, const Factors& factors, const float* gains, std::int64_t block_rows,
             std::int64_t batch_rows);

  /// At most what it keeps for each row of a batch.
  static std::int64_t row_bytes(const Call& call);

  /// Projects the rows of a batch, and hands each to `prepare` once.
  void run(std::int64_t count, const WidenRow& widen, const PrepareRow& prepare) const;

  /// The results, as activations in spans of `task_outputs` ranks, and their scales in int16.
  [[nodiscard]] std::uint8_t* values_at(std::int64_t row, std::int64_t rank) const;
  [[nodiscard]] float* scales_at(std::int64_t row, std::int64_t rank) const;

 private:
  struct Group;

  void pack_down() const;
  void round_row(Group& group, int row, float* values) const;
  void project(const Group& group, std::int64_t first_tile, int tiles) const;
  void add_giants(const Stripped& row, std::int64_t first_rank, int ranks, float* sums) const;

  [[nodiscard]] int columns_in(std::int64_t span) const;
  [[nodiscard]] std::uint8_t* panels_at(std::int64_t first_tile, std::int64_t span) const;

  const Call& call_;
  const Factors& factors_;
  const float* gains_;
  std::int64_t block_rows_;
  std::int64_t batch_rows_;
  std::int64_t spans_;
  std::int64_t span_bytes_;

  std::uint8_t* panels_ = nullptr;  // [tile / task_tiles][span]
  std::uint8_t* values_;            // [rank / task_outputs][row][task_outputs]
  float* scales_;                   // [rank / task_outputs][row]
};

}  // namespace packmul
