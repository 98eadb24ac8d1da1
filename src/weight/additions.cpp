#include "weight/additions.hpp"

#include <algorithm>
#include <functional>

#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/scratch.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

std::vector<std::int32_t> checked_order(std::span<const std::int64_t> order, std::int64_t columns) {
  if (order.empty()) return {};
  if (std::ssize(order) != columns)
    fail("with: the input order has ", order.size(), " entries for ", columns, " columns.");
  std::vector<std::uint8_t> is_named(columns);
  for (const std::int64_t channel : order) {
    if (channel < 0 || channel >= columns || is_named[channel]++ != 0) {
      fail("with: the input order must be a permutation of 0 to ", columns - 1, ", but ", channel,
           " is out of range or comes twice.");
    }
  }
  return {order.begin(), order.end()};
}

std::vector<float> checked_scale(const ConstVector& scale, std::int64_t columns) {
  if (scale.size != columns)
    fail("with: the input scale has ", scale.size, " values for ", columns, " columns.");
  std::vector<float> values(columns);
  read_values(scale, values.data());
  // Within these, a scale and its reciprocal are both normal numbers.
  const auto bad =
      std::ranges::find_if_not(values, [](float it) { return it >= 0x1p-126F && it <= 0x1p126F; });
  if (bad != values.end()) {
    fail("with: the input scale must be positive and finite, but column ", bad - values.begin(),
         " has ", *bad, ".");
  }
  return values;
}

}  // namespace

HeldAdditions::HeldAdditions(const Weight& base, const Additions& given)
    : first_row_(base.first_row()),
      channels_(base.columns()),
      order_(checked_order(given.input_order, channels_)),
      adapters_(given.adapters),
      delta_(given.delta),
      owner_(given.owner) {
  if (given.input_scale) {
    const std::vector<float> scale = checked_scale(*given.input_scale, channels_);
    tile_scale_ = scale;
    std::ranges::transform(order_, tile_scale_.begin(), [&](auto it) { return scale[it]; });
  }
  if (adapters_) check_low_rank("with", base, *adapters_);
  if (delta_ && (delta_->rows != base.rows() || delta_->columns != channels_)) {
    fail("with: the delta must be ", base.rows(), " x ", channels_, ", not ", delta_->rows, " x ",
         delta_->columns, ".");
  }
  if (adapters_ && adapters_->gains.size == 0) adapters_.reset();
  lay_out_down();
}

HeldAdditions::HeldAdditions(const HeldAdditions& whole, std::int64_t begin, std::int64_t end)
    : first_row_(whole.first_row_),
      channels_(end - begin),
      order_(whole.order_),
      tile_scale_(whole.tile_scale_),
      adapters_(whole.adapters_),
      delta_(whole.delta_),
      owner_(whole.owner_) {
  for (std::int32_t& channel : order_) {
    channel =
        static_cast<std::int32_t>((channel >= begin && channel < end ? channel : end) - begin);
  }
  if (order_.empty() && !tile_scale_.empty())
    tile_scale_.assign(whole.tile_scale_.begin() + begin, whole.tile_scale_.begin() + end);
  if (adapters_) adapters_->down = columns_of(adapters_->down, begin, channels_);
  if (delta_) delta_ = columns_of(*delta_, begin, channels_);
  lay_out_down();
}

/// A pass orders and divides its input before the adapters see it, so `down` must undo both.
void HeldAdditions::lay_out_down() {
  if (!adapters_ || !moves_or_scales()) return;
  const ConstMatrix& down = adapters_->down;
  const std::int64_t width = order_.empty() ? channels_ : std::ssize(order_);
  tile_down_.resize(down.rows * width);
  std::vector<float> row(channels_ + 1);
  for (std::int64_t rank = 0; rank < down.rows; ++rank) {
    float* to = tile_down_.data() + rank * width;
    read_values(part_of_row(down, rank, 0, channels_), order_.empty() ? to : row.data());
    std::ranges::transform(order_, to, [&](auto channel) { return row[channel]; });
    std::ranges::transform(tile_scale_, std::span(to, width), to, std::multiplies());
  }
}

std::optional<LowRank> HeldAdditions::tile_adapters(const Weight& view) const {
  if (!adapters_) return std::nullopt;
  LowRank term = *adapters_;
  term.up = rows_of(term.up, view.first_row() - first_row_, view.rows());
  if (moves_or_scales())
    term.down = {tile_down_.data(), term.down.rows, std::ssize(tile_down_) / term.down.rows};
  return term;
}

std::optional<ConstMatrix> HeldAdditions::delta(const Weight& view) const {
  if (!delta_) return std::nullopt;
  return rows_of(*delta_, view.first_row() - first_row_, view.rows());
}

void HeldAdditions::to_channels(const float* from, float* to) const {
  const auto value = [&](std::int64_t i) {
    return tile_scale_.empty() ? from[i] : from[i] / tile_scale_[i];
  };
  for (std::int64_t i = 0; order_.empty() && i < channels_; ++i) to[i] = value(i);
  for (std::int64_t i = 0; i < std::ssize(order_); ++i) {
    if (order_[i] < channels_) to[order_[i]] = value(i);
  }
}

void HeldAdditions::add_row(const Weight& view, std::int64_t row, float* values) const {
  const std::int64_t place = view.first_row() - first_row_ + row;
  const std::int64_t ranks = adapters_ ? adapters_->gains.size : 0;
  thread_local Scratch scratch;
  auto* added = scratch.take<float>(channels_ + 2 * ranks);
  const auto add = [&](const ConstVector& terms, float factor) {
    read_values(terms, added);
    for (std::int64_t i = 0; i < channels_; ++i) values[i] += factor * added[i];
  };
  if (delta_) add(part_of_row(*delta_, place, 0, channels_), 1);
  if (!adapters_) return;
  float* up = added + channels_;
  float* gains = up + ranks;
  read_values(part_of_row(adapters_->up, place, 0, ranks), up);
  read_values(adapters_->gains, gains);
  for (std::int64_t rank = 0; rank < ranks; ++rank)
    add(part_of_row(adapters_->down, rank, 0, channels_), up[rank] * gains[rank]);
}

void check_is_matrix(const char* operation, const Weight& weight) {
  if (weight.experts() > 0)
    fail(operation, ": it takes one matrix, not a stack of ", weight.experts(), ". Use expert().");
}

void check_is_bare(const char* operation, const Weight& weight) {
  check_is_matrix(operation, weight);
  if (weight.additions() != nullptr)
    fail(operation, ": it would leave out the weight's additions. Use base().");
}

void check_low_rank(const char* operation, const Weight& weight, const LowRank& term) {
  const auto& [down, up, gains] = term;
  if (gains.size >= 0 && down.rows == gains.size && down.columns == weight.columns() &&
      up.rows == weight.rows() && up.columns == gains.size) {
    return;
  }
  fail(operation, ": with ", gains.size, " gains and a ", weight.rows(), " x ", weight.columns(),
       " weight, down must be ", gains.size, " x ", weight.columns(), " and up ", weight.rows(),
       " x ", gains.size, ", not ", down.rows, " x ", down.columns, " and ", up.rows, " x ",
       up.columns, ".");
}

}  // namespace packmul
