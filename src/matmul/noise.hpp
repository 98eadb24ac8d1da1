#pragma once

// Predicts the error that rounding adds to each row of a product, and gathers its result's energy.

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "matmul/call.hpp"
#include "matmul/cuts.hpp"
#include "weight/profile.hpp"

namespace packmul {

struct RowOutcome {
  /// The squared error, with a margin for chance. It is infinite for a row that was left undone.
  double noise = std::numeric_limits<double>::infinity();
  /// Of the result with or without the bias, whichever is less: a bias can cancel a product, or
  /// hide its error. It is not finite where that is out of range.
  float energy = 0;
};

/// The outcome of each row of a pass. Rows count as in its RowSet.
class RoundingNoise {
 public:
  RoundingNoise(const Call& call, const Profile& profile, std::int64_t rows);

  [[nodiscard]] const Profile& profile() const { return profile_; }
  /// What rounded adapters add to a row whose squares sum to 1. It comes before any row.
  void set_adapter_noise(double noise) { adapter_noise_ = noise; }

  void note_int8(std::int64_t row, const RowNoise& noise);
  void note_bfloats(std::int64_t row, const BfloatNoise& noise);
  /// For weights that were rounded again.
  void add_panels(std::int64_t row, double noise) {
    rows_[row].noise += panel_margin_ * squared_scale_ * noise;
  }
  void add_adapters(std::int64_t row, double noise) { rows_[row].noise += noise; }
  void note_result(std::int64_t row, const OutputEnergy& energy);

  [[nodiscard]] std::span<const RowOutcome> outcomes() const { return rows_; }

 private:
  [[nodiscard]] double total(double of_weight, float input) const;

  const Profile& profile_;
  double squared_scale_;
  // The squares of what chance may multiply an error by, if it is in the inputs or the weights.
  double input_margin_;
  double bfloat_margin_;
  double panel_margin_;
  double level_margin_;
  double adapter_noise_ = 0;
  std::vector<RowOutcome> rows_;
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

/// The energies of the outputs of a batch's tasks, in the calling thread's memory. Each task has
/// its own, so that their sums do not depend on the threads. Unless it is `wanted`, it does
/// nothing.
class TaskEnergies {
 public:
  TaskEnergies(bool wanted, const Cuts& cuts);

  /// Room for each row of a block, or null.
  [[nodiscard]] OutputEnergy* of_task(std::int64_t block, std::int64_t group) const;
  /// After the tasks, for a batch of `count` rows from `first_row` on.
  void add_to(RoundingNoise* noise, std::int64_t first_row, std::int64_t count) const;

 private:
  const Cuts& cuts_;
  OutputEnergy* energies_ = nullptr;  // [group][row]
};

}  // namespace packmul
