#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "packmul/weight.hpp"

namespace packmul {

/// A weight's `Additions`, checked and laid out for products. Views of its rows share them.
///
/// A *channel* is a column of the weight, and a *tile column* one of its `base()`. Without an input
/// order they are the same. With one, a range of channels may lie anywhere in the tiles, so such a
/// view keeps all tile columns, and those outside it meet zeros.
class HeldAdditions {
 public:
  HeldAdditions(const Weight& base, const Additions& given);
  /// For the channels from `begin` up to `end`.
  HeldAdditions(const HeldAdditions& whole, std::int64_t begin, std::int64_t end);

  /// The channel of each tile column, or for one outside the view, the number of channels. It is
  /// empty without an input order.
  [[nodiscard]] const std::vector<std::int32_t>& order() const { return order_; }
  /// The input scale of each tile column, or nothing.
  [[nodiscard]] const std::vector<float>& tile_scale() const { return tile_scale_; }
  [[nodiscard]] bool moves_or_scales() const { return !order_.empty() || !tile_scale_.empty(); }

  /// The adapters of a view, for an input that has been ordered and scaled for the tiles.
  [[nodiscard]] std::optional<LowRank> tile_adapters(const Weight& view) const;
  [[nodiscard]] std::optional<ConstMatrix> delta(const Weight& view) const;

  /// Turns a value for each tile column into one for each channel, divided by the input scale.
  void to_channels(const float* from, float* to) const;
  /// Adds a row of the view's delta and adapters.
  void add_row(const Weight& view, std::int64_t row, float* values) const;

 private:
  void lay_out_down();

  std::int64_t first_row_;  // the stored row at which `up` and the delta start
  std::int64_t channels_;
  std::vector<std::int32_t> order_;
  std::vector<float> tile_scale_;
  std::optional<LowRank> adapters_;
  std::vector<float> tile_down_;  // unless `down` serves as it is
  std::optional<ConstMatrix> delta_;
  std::shared_ptr<const void> owner_;
};

/// These throw an Error for a stack, and the second also for a weight with additions.
void check_is_matrix(const char* operation, const Weight& weight);
void check_is_bare(const char* operation, const Weight& weight);

void check_low_rank(const char* operation, const Weight& weight, const LowRank& term);

}  // namespace packmul
