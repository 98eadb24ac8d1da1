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

  [[nodiscard]] InputNorms norms() const {
    return {profile_.rest.data(), profile_.dominant.data()};
  }
  /// What rounded adapters add to a row whose squares sum to 1. It comes before any row.
  void set_adapter_noise(double noise) { adapter_noise_ = noise; }

  void note_int8(std::int64_t row, const RowNoise& noise);
  void note_bfloats(std::int64_t row, const RowEnergy& energy);
  /// For weights that were rounded again. `spans` are a block's Int8Spans, as a Task has them.
  void add_panels(std::int64_t first_row, int rows, const void* spans,
                  std::span<const float> panel_noise);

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

/// Gathers the `panel_noise` of a batch's tasks, in the calling thread's memory.
class PanelNoise {
 public:
  PanelNoise(bool wanted, const Cuts& cuts, std::int64_t spans);

  void clear() const;
  /// Null unless it is wanted.
  [[nodiscard]] float* of_task(std::int64_t block, std::int64_t group) const;
  /// For each span, the sum over the block's tasks. It is empty unless it is wanted. Call it once.
  [[nodiscard]] std::span<const float> of_block(std::int64_t block) const;

 private:
  std::int64_t blocks_;
  std::int64_t groups_;
  std::int64_t spans_;
  float* values_ = nullptr;
};

}  // namespace packmul
