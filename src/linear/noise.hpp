#pragma once

// Predicts the error that rounding adds to each row of a product.

#include <cstdint>
#include <span>
#include <vector>

#include "linear/call.hpp"
#include "linear/cuts.hpp"
#include "weight/profile.hpp"

namespace packmul {

/// The squared error of each row of a pass, with a margin for chance. Rows count as in its RowSet.
class RoundingNoise {
 public:
  RoundingNoise(const Call& call, const Profile& profile, std::int64_t rows);

  [[nodiscard]] InputNorms norms() const { return profile_.norms.data(); }
  /// What rounded adapters add to a row whose squares sum to 1. It comes before any row.
  void set_adapter_noise(double noise) { adapter_noise_ = noise; }

  void note_int8(std::int64_t row, const RowNoise& noise);
  void note_bfloats(std::int64_t row, const RowEnergy& energy);
  /// For weights that were rounded again.
  void add_panels(std::int64_t row, double noise) {
    rows_[row] += weight_margin_ * squared_scale_ * noise;
  }

  /// It is infinite for a row that was left undone.
  [[nodiscard]] std::span<const double> of_rows() const { return rows_; }

 private:
  [[nodiscard]] double total(double of_weight, float input) const;

  const Profile& profile_;
  double squared_scale_;
  // The squares of what chance may multiply an error by, if it is in the inputs or the weights.
  double input_margin_;
  double weight_margin_;
  double adapter_noise_ = 0;
  std::vector<double> rows_;
};

/// The noise of weights that a batch's tasks round again, in the calling thread's memory. Unless it
/// is `wanted`, it does nothing.
class PanelNoise {
 public:
  PanelNoise(bool wanted, const Cuts& cuts, std::int64_t spans);

  /// Keeps each span's `exposure`, while the row is in the cache. The spans are `stride` apart.
  void note_row(std::int64_t row, const void* first_span, int stride) const;
  void clear_tasks() const;
  /// A task's `panel_noise`.
  [[nodiscard]] float* of_task(std::int64_t block, std::int64_t group) const;
  /// After the tasks, for a batch of `count` rows from `first_row` on.
  void add_to(RoundingNoise* noise, std::int64_t first_row, std::int64_t count) const;

 private:
  const Cuts& cuts_;
  std::int64_t spans_;
  std::int64_t task_values_;
  float* of_tasks_ = nullptr;   // [block][group][span]
  float* exposures_ = nullptr;  // [row][span]
};

}  // namespace packmul
