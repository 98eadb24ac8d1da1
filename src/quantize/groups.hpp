#pragma once

// The sums that a search takes over a block's values. Each loop over lanes is left with no branch
// and no inner loop, so that the compiler vectorizes it without reordering any sum.

#include <array>

#include "formats/layout.hpp"
#include "quantize/numbers.hpp"
#include "quantize/rounder.hpp"

namespace packmul::quantizer {

/// The groups of a block, side by side in lanes. If `Weighted`, so are all means and errors.
template <Layout L, bool Weighted>
class Groups {
 public:
  static constexpr int count = L.block / L.group;
  /// A lone group fills a vector with copies of itself, to try as many grids at once.
  static constexpr int copies = count == 1 ? 4 : 1;
  static constexpr int lanes = count * copies;
  static constexpr bool has_offset = L.offset != Offset::None;

  using Lanes = std::array<float, lanes>;

  /// In each lane, the values `origin + step * level` that codes can stand for.
  struct Grids {
    Lanes step{};
    Lanes origin{};
  };

  struct Fits {
    Grids grids;
    Lanes error{};
  };

  Groups(const float* values, const float* weights) {
    for (int lane = 0; lane < lanes; ++lane) {
      for (int i = 0; i < L.group; ++i) values_[i][lane] = values[lane / copies * L.group + i];
      for (int i = 0; Weighted && i < L.group; ++i)
        weights_[i][lane] = weights[lane / copies * L.group + i];
    }
    for (int lane = 0; lane < lanes; ++lane) {
      float low = values_[0][lane];
      float high = low;
      float sum = 0;
      float total = 0;
#pragma GCC unroll 32
      for (int i = 0; i < L.group; ++i) {
        low = lesser(low, values_[i][lane]);
        high = greater(high, values_[i][lane]);
        sum += weighed(values_[i][lane], i, lane);
        total += weighed(1, i, lane);
      }
      low_[lane] = low;
      high_[lane] = high;
      total_[lane] = total;
      mean_[lane] = sum / total;
    }
  }

  const Lanes& low() const { return low_; }
  const Lanes& high() const { return high_; }
  const Lanes& mean() const { return mean_; }

  /// The grids as they are, with the squared error of rounding to them.
  Fits measure(const Grids& grids) const {
    Fits fits{grids};
    for (int lane = 0; lane < lanes; ++lane) {
      const Rounder<L> rounder(grids.step[lane]);
      float error = 0;
#pragma GCC unroll 32
      for (int i = 0; i < L.group; ++i) {
        const float height = above_origin(grids, i, lane);
        const float miss = height - grids.step[lane] * rounder.level(height);
        error += weighed(miss, i, lane) * miss;
      }
      fits.error[lane] = error;
    }
    return fits;
  }

  /// Rounds to the grids, and returns the grids that are best for the resulting codes. Their
  /// origins are zero or have the sign of `origin_sign`. Their squared errors lack a term that
  /// depends on the values alone.
  Fits refit(const Grids& grids, float origin_sign) const {
    Fits fits;
    for (int lane = 0; lane < lanes; ++lane) {
      const Rounder<L> rounder(grids.step[lane]);
      // Products about the mean stay accurate when the values are far from zero.
      const float mean = has_offset ? mean_[lane] : 0.0F;
      float sum = 0;
      float squares = 0;
      float products = 0;
#pragma GCC unroll 32
      for (int i = 0; i < L.group; ++i) {
        const float level = rounder.level(above_origin(grids, i, lane));
        const float share = weighed(level, i, lane);
        sum += share;
        squares += share * level;
        products += share * (values_[i][lane] - mean);
      }
      if constexpr (has_offset) {
        const float total = Weighted ? total_[lane] : L.group;
        const float mean_level = sum / total;
        // Where one weight dwarfs the rest, rounding noise must not pass for a spread of levels.
        const float spread = greater(squares - sum * mean_level, Weighted ? 0x1p-18F * squares : 0);
        const float free_step = products * inverse_or_zero(spread);
        const float free_origin = mean - free_step * mean_level;
        const float step_from_zero = (products + mean * sum) * inverse_or_zero(squares);
        const bool is_free = free_origin * origin_sign >= 0;
        const float step = is_free ? free_step : step_from_zero;
        const float bias = is_free ? 0.0F : mean - step * mean_level;
        fits.grids.step[lane] = step;
        fits.grids.origin[lane] = is_free ? free_origin : 0.0F;
        fits.error[lane] = step * (step * spread - 2 * products) + total * bias * bias;
      } else {
        const float step = products * inverse_or_zero(squares);
        fits.grids.step[lane] = step;
        fits.error[lane] = -step * products;
      }
    }
    return fits;
  }

 private:
  float above_origin(const Grids& grids, int i, int lane) const {
    return has_offset ? values_[i][lane] - grids.origin[lane] : values_[i][lane];
  }

  float weighed(float value, int i, int lane) const {
    return Weighted ? value * weights_[i][lane] : value;
  }

  std::array<Lanes, L.group> values_;
  std::array<Lanes, L.group> weights_;
  Lanes total_;
  Lanes low_;
  Lanes high_;
  Lanes mean_;
};

}  // namespace packmul::quantizer
