// A block is fitted in three passes:
//  1. each group gets its ideal grid, the best least-squares fit from a few starting points;
//  2. the widest of those set the float16 scales, and each group takes the best of the grids near
//     its ideal that the format can store;
//  3. the values are rounded to these grids.

#include "quantize/search.hpp"

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>

#include "formats/table.hpp"
#include "quantize/direct.hpp"
#include "quantize/groups.hpp"
#include "quantize/numbers.hpp"
#include "quantize/rounder.hpp"
#include "quantize/trials.hpp"

namespace packmul::quantizer {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

std::uint8_t to_byte(float whole) { return static_cast<std::uint8_t>(whole); }

double sum_of(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

/// The float16 that is `places` further from zero than the one nearest to `value`, kept finite.
std::uint16_t half_near(float value, int places = 0) {
  constexpr int sign = 0x8000;
  constexpr int largest_finite = 0x7BFF;
  const int nearest = float_to_half(value);
  const int magnitude = std::clamp((nearest & ~sign) + places, 0, largest_finite);
  return static_cast<std::uint16_t>((nearest & sign) | magnitude);
}

/// A float16 of which `value` is about `multiple` times. Among subnormals the nearest one can fall
/// far short, or be zero; the next one then serves, with a smaller multiple.
std::uint16_t half_unit(float value, float multiple) {
  const float nearest = half_to_float(half_near(value / multiple));
  const bool falls_short = std::abs(nearest) * (std::abs(multiple) + 0.5F) < std::abs(value);
  return half_near(value / multiple, falls_short ? 1 : 0);
}

/// The first of the `count` integers from `low` to `high` that are nearest to `target`.
float first_of_nearest(int count, float target, float low, float high) {
  const auto others = static_cast<float>(count - 1);
  return round_to_even(clamp(target - others / 2, low, high - others));
}

/// Near-ties go to the earlier fit. Were rounding noise to decide them, like groups would get
/// unlike steps, which their sub-scales would then have to approximate.
bool is_clearly_less(float error, float best) { return error + 0x1p-19F * std::abs(error) < best; }

template <Layout L, bool Weighted>
class Search {
  using Groups = quantizer::Groups<L, Weighted>;

 public:
  static bool fit(const float* values, const float* weights, Block& block) {
    const Groups groups(values, weights);
    const Interval range{std::ranges::min(groups.low()), std::ranges::max(groups.high())};
    if (!is_in_reach(range)) return false;
    if (is_flat(range)) {
      if constexpr (L.offset == Offset::Added) return fit_range(L, values, block);
      store_constant(static_cast<float>(sum_of({values, L.block}) / L.block), block);
      return true;
    }
    // Sub-offsets are unsigned, so the origins of a block share one sign.
    float origin_sign = range.low >= 0 && fits_half(range.high / highest_sub) ? 1.0F : -1.0F;
    if (L.offset == Offset::Added) origin_sign = 0;
    const Grids ideal = ideal_grids(groups, origin_sign);
    if constexpr (L.sub_bits > 0) {
      store_codes(values, store_nested_scales(groups, ideal, block), block);
    } else {
      store_codes(values, store_scale(groups, ideal, block), block);
    }
    return true;
  }

 private:
  using Grids = typename Groups::Grids;
  using Fits = typename Groups::Fits;

  static constexpr int group_count = Groups::count;
  static constexpr int copies = Groups::copies;
  static constexpr int lanes = Groups::lanes;
  static constexpr bool has_offset = Groups::has_offset;
  static constexpr float lowest_sub = L.sub_bits > 0 ? -L.sub_zero : 1;
  static constexpr float highest_sub = L.sub_bits > 0 ? (1 << L.sub_bits) - 1 - L.sub_zero : 1;
  static constexpr float widest_sub = -lowest_sub > highest_sub ? lowest_sub : highest_sub;

  static_assert((L.sub_bits == 0) == (group_count == 1), "sub-scales are for blocks of groups");
  static_assert(!has_offset || (L.offset == Offset::Subtracted) == (L.sub_bits > 0),
                "offsets are added to a lone group, or subtracted as sub-offsets");
  static_assert(has_offset ? level_of<L>(0) == 0 : level_of<L>(0) < 0,
                "the search needs levels that start at the origin, or signed ones and no offset");

  /// Whether finite float16 scales can span the range.
  static bool is_in_reach(Interval range) {
    if constexpr (L.offset == Offset::Added) {
      return fits_half(range.low) && fits_half((range.high - range.low) / top_code<L>);
    } else if constexpr (has_offset) {
      const float depth = greater(-range.low, 0);
      return fits_half(depth / highest_sub) &&
             fits_half((range.high + depth) / (highest_sub * top_code<L>));
    } else {
      return fits_half(greater(-range.low, range.high) / (widest_sub * level_of<L>(0)));
    }
  }

  /// Whether the values are too close together for codes or sub-scales to tell them apart.
  static bool is_flat(Interval range) {
    const float resolution = greater(2 * std::abs(widest_sub), top_code<L>);
    const float tolerance = has_offset ? 0.0F : std::abs(range.low) / resolution;
    return range.high - range.low <= tolerance;
  }

  /// The best grid of each group among `Count` trials. `try_grids(first)` returns the fits of
  /// trial `first`, and in the lanes of a group's copies those of the trials after it.
  template <int Count, class Try>
  static Fits best_of(Try try_grids) {
    static_assert(Count % copies == 0);
    Fits best;
    best.error.fill(infinity);
#pragma GCC unroll 1
    for (int first = 0; first < Count; first += copies) {
      const Fits fits = try_grids(first);
#pragma GCC unroll 1
      for (int lane = 0; lane < lanes; ++lane) keep_better(fits, lane, best, lane);
    }
    for (int copy = 1; copy < copies; ++copy) keep_better(best, copy, best, 0);
    return best;
  }

  static void keep_better(const Fits& fits, int from, Fits& best, int to) {
    const bool is_better = is_clearly_less(fits.error[from], best.error[to]);
    best.grids.step[to] = select(is_better, fits.grids.step[from], best.grids.step[to]);
    best.grids.origin[to] = select(is_better, fits.grids.origin[from], best.grids.origin[to]);
    best.error[to] = select(is_better, fits.error[from], best.error[to]);
  }

  static Grids ideal_grids(const Groups& groups, float origin_sign) {
    static constexpr auto trials = [] {
      if constexpr (has_offset) {
        return range_trials<L>();
      } else {
        return extreme_trials<L, Weighted>();
      }
    }();
    const Fits best = best_of<(trials.size() + copies - 1) / copies * copies>([&](int first) {
      Grids grids;
#pragma GCC unroll 1
      for (int lane = 0; lane < lanes; ++lane) {
        const auto trial = trials[(first + lane % copies) % trials.size()];
        const float low = groups.low()[lane];
        const float high = groups.high()[lane];
        if constexpr (has_offset) {
          const float bottom = select(low * origin_sign < 0, 0, low);
          grids.step[lane] = (high - bottom) / (trial.high - trial.low);
          grids.origin[lane] = bottom - trial.low * grids.step[lane];
        } else {
          grids.step[lane] = select(-low > high, low, high) / trial;
        }
      }
      return groups.refit(grids, origin_sign);
    });
    return best.grids;
  }

  static Grids store_scale(const Groups& groups, const Grids& ideal, Block& block) {
    const Fits best = best_of<copies>([&](int) {
      Grids grids;
      for (int lane = 0; lane < lanes; ++lane) {
        grids.step[lane] = half_to_float(half_near(ideal.step[0], lane - 1));
        grids.origin[lane] = has_offset ? half_to_float(half_near(ideal.origin[0])) : 0;
      }
      return groups.measure(grids);
    });
    block.scale = float_to_half(best.grids.step[0]);
    block.offset = float_to_half(best.grids.origin[0]);
    return best.grids;
  }

  static Grids store_nested_scales(const Groups& groups, const Grids& ideal, Block& block) {
    block.scale = half_unit(extreme_value(ideal.step.data(), group_count), widest_sub);
    block.offset = half_unit(-extreme_value(ideal.origin.data(), group_count), highest_sub);
    const float step_unit = half_to_float(block.scale);
    const float origin_unit = -half_to_float(block.offset);
    const float per_step_unit = inverse_or_zero(step_unit);
    const float per_origin_unit = inverse_or_zero(origin_unit);

    constexpr int steps = has_offset ? 3 : L.sub_bits - 1;
    constexpr int origins = has_offset ? 2 : 1;
    const Fits best = best_of<steps * origins>([&](int trial) {
      const int step_index = trial / origins;
      const auto step_place = static_cast<float>(step_index);
      const auto origin_place = static_cast<float>(trial % origins);
      Grids grids;
#pragma GCC unroll 1
      for (int g = 0; g < group_count; ++g) {
        const float sub =
            first_of_nearest(steps, ideal.step[g] * per_step_unit, lowest_sub, highest_sub);
        grids.step[g] = step_unit * (sub + step_place);
        if constexpr (has_offset) {
          // The origin moves with the step, so that the group's mean keeps its level.
          const float mean = groups.mean()[g];
          const float mean_level =
              clamp((mean - ideal.origin[g]) * inverse_or_zero(ideal.step[g]), 0, top_code<L>);
          const float origin = mean - mean_level * grids.step[g];
          const float sub_offset =
              first_of_nearest(origins, origin * per_origin_unit, 0, highest_sub);
          grids.origin[g] = origin_unit * (sub_offset + origin_place);
        }
      }
      return groups.measure(grids);
    });

    for (int g = 0; g < group_count; ++g) {
      const float sub = round_to_even(best.grids.step[g] * per_step_unit);
      const float sub_offset = round_to_even(best.grids.origin[g] * per_origin_unit);
      block.subs[g] = to_byte(sub + L.sub_zero);
      block.subs[group_count + g] = to_byte(sub_offset);
    }
    return has_offset ? best.grids : refit_scale(groups, best, block);
  }

  /// The widest group set the block's scale alone. This fits it to all groups, if that is better.
  static Grids refit_scale(const Groups& groups, const Fits& stored, Block& block) {
    const auto sub = [&](int g) { return static_cast<float>(block.subs[g] - L.sub_zero); };
    const Grids ideal = groups.refit(stored.grids, 0).grids;
    float products = 0;
    float squares = 0;
    for (int g = 0; g < group_count; ++g) {
      products += sub(g) * ideal.step[g];
      squares += sub(g) * sub(g);
    }
    const std::uint16_t scale = half_near(products * inverse_or_zero(squares));
    Grids grids;
    for (int g = 0; g < group_count; ++g) grids.step[g] = half_to_float(scale) * sub(g);
    if (sum_of(groups.measure(grids).error) >= sum_of(stored.error)) return stored.grids;
    block.scale = scale;
    return grids;
  }

  static void store_codes(const float* __restrict values, const Grids& grids, Block& block) {
    for (int g = 0; g < group_count; ++g) {
      const Rounder<L> rounder(grids.step[g]);
      const float origin = grids.origin[g];
#pragma GCC unroll 1
      for (int i = g * L.group; i < (g + 1) * L.group; ++i) {
        block.codes[i] = static_cast<std::uint8_t>(rounder.code(values[i] - origin));
      }
    }
  }

  /// All the error of a constant block comes from rounding to float16. So this tries each level for
  /// the scale that rounds best, and lets an offset take up what remains.
  static void store_constant(float value, Block& block) {
    float least_miss = infinity;
    int best_code = 0;
    float best_sub = 0;
    for (int code = 0; code <= top_code<L> && least_miss > 0; ++code) {
      const float level = level_of<L>(code);
      const float step = value * inverse_or_zero(level);
      for (const int places : {0, 1}) {
        const std::uint16_t scale = half_near(step / widest_sub, places);
        const float unit = half_to_float(scale);
        const float sub =
            first_of_nearest(1, step * inverse_or_zero(unit), lowest_sub, highest_sub);
        const float excess = unit * sub * level - value;
        const std::uint16_t offset = has_offset ? half_near(excess) : 0;
        const float miss = std::abs(excess - half_to_float(offset));
        if (miss < least_miss) {
          least_miss = miss;
          best_code = code;
          best_sub = sub;
          block.scale = scale;
          block.offset = offset;
        }
      }
    }
    std::fill_n(block.subs.begin(), group_count, to_byte(best_sub + L.sub_zero));
    std::fill_n(block.subs.begin() + group_count, group_count, has_offset ? 1 : 0);
    std::fill_n(block.codes.begin(), L.block, static_cast<std::uint8_t>(best_code));
  }
};

using FitBlock = bool (*)(const float* values, const float* weights, Block& block);

template <bool Weighted>
constexpr auto searches = for_each_format([]<std::size_t Index>() -> FitBlock {
  constexpr FormatSpec spec = format_specs[Index];
  constexpr bool has_half_scales =
      spec.layout.family == Family::Codes && spec.layout.scale == Scale::Half;
  if constexpr (has_half_scales && (Weighted ? spec.layout.group <= 32 : spec.fit == Fit::Search)) {
    return &Search<spec.layout, Weighted>::fit;
  } else {
    return nullptr;
  }
});

}  // namespace

bool fit_search(const FormatSpec& spec, const float* values, const float* weights, Block& block) {
  const auto& table = weights == nullptr ? searches<false> : searches<true>;
  return table[&spec - format_specs.data()](values, weights, block);
}

}  // namespace packmul::quantizer
