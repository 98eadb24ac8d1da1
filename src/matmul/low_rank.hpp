#pragma once

#include <cstdint>
#include <vector>

#include "matmul/noise.hpp"
#include "matmul/projection.hpp"

namespace packmul {

/// The low-rank term of one pass. Rows are projected down while they are prepared, and a task adds
/// the way up to its sums, so that neither x nor y is read again.
class LowRankTerm {
 public:
  LowRankTerm(const Call& call, Arithmetic arithmetic, std::int64_t block_rows,
              std::int64_t batch_rows);
  LowRankTerm(const LowRankTerm&) = delete;
  LowRankTerm& operator=(const LowRankTerm&) = delete;

  [[nodiscard]] const Projection& projection() const { return projection_; }
  /// The squared error that rounding adds on the way down, for a row whose squares sum to 1.
  [[nodiscard]] double rounding_noise() const { return down_noise_; }
  /// Adds that of the way up, for a batch of `count` rows from `first_row` on.
  void add_noise(RoundingNoise* noise, std::int64_t first_row, std::int64_t count) const;

  /// Applies the weight's scale to some tiles of sums, and adds the term. The first sum belongs to
  /// output `origin`. With more than `most_dot_rows`, `sums` is the start of a task's.
  void add(float* sums, int tiles, std::int64_t origin, std::int64_t first_row, int rows) const;

 private:
  void measure();
  void balance();
  DenseTile up_tile(std::int64_t first_row, std::int64_t rank, TileValues& copy) const;
  [[nodiscard]] int ranks_from(std::int64_t rank) const;

  const Call& call_;
  Factors factors_;
  float* gains_;
  float* up_factors_ = nullptr;  // for each column of up, if it is balanced
  Projection projection_;
  double down_noise_ = 0;
  std::vector<float> up_norms_;  // of each rank, in bfloat16 only
  std::vector<float> up_along_;  // each rank's part in the direction that most of them share
};

}  // namespace packmul
