// A block is fitted in three passes:
//  1. each few values find their nearest entries at scales over a wide range, and each group gets
//     the scale that is best for those;
//  2. the widest sets the float16 scale, and each group takes the best of the sub-scales near its
//     own, choosing among the entries found;
//  3. the float16 scale is refitted to the chosen entries.

#include "quantize/codebook.hpp"

#include <cmath>
#include <limits>

#include "quantize/codebook_search.hpp"
#include "quantize/numbers.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul::quantizer {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();

template <Layout L>
class CodebookFit {
 public:
  PACKMUL_WIDE_VECTORS static bool fit(const float* values, const float* weights,
                                       CodebookBlock& block) {
    block = {};
    const float amax = amax_of(values, L.block);
    if (!fits_half(2 * amax / table[level_count - 1] / widest * L.scale_divisor)) return false;
    if (amax < 0x1p-30F) return true;
    return CodebookFit(values, weights, amax, block).run(amax);
  }

 private:
  using Search = EntrySearch<L.codebook>;

  static constexpr auto table = L.table;
  static constexpr Flags flags = L.codebook.flags;
  static constexpr int level_count = Search::level_count;
  static constexpr int entry_values = L.codebook.entry_values;
  static constexpr int group_entries = L.group / entry_values;
  static constexpr int groups = L.block / L.group;
  static constexpr int top_sub = (1 << L.sub_bits) - 1;
  static constexpr float widest = 2 * top_sub + 1;
  /// Where flags shift the levels instead of giving signs, each scale takes a lane for either.
  static constexpr bool shifts = flags == Flags::EachEight || flags == Flags::EachGroup;
  static constexpr int scale_count = shifts ? trial_lanes / 2 : trial_lanes;

  using Scales = std::array<float, scale_count>;

  /// The root mean square of the codebook's levels.
  static inline const float typical_level = [] {
    double sum = 0;
    constexpr int count = entry_values << L.codebook.index_bits;
    for (int i = 0; i < count; ++i)
      sum += std::pow(table[codebook_code<L.codebook>(i / entry_values, i % entry_values)], 2);
    return static_cast<float>(std::sqrt(sum / count));
  }();

  /// The weighted sums of value times level, and of the levels' squares.
  struct Sums {
    float products = 0;
    float squares = 0;

    void operator+=(const Sums& other) {
      products += other.products;
      squares += other.squares;
    }
    /// Less a term that depends on the values alone.
    [[nodiscard]] float error(float scale) const {
      return scale * (scale * squares - 2 * products);
    }
  };

  struct Candidate {
    int entry = 0;
    Sums sums{};
  };

  struct Choice {
    std::array<int, group_entries> lanes{};
    Sums sums{};
    float error = infinity;
  };

  CodebookFit(const float* values, const float* weights, float amax, CodebookBlock& block)
      : block_(block) {
    for (int i = 0; i < L.block; ++i) {
      targets_[i] = values[i] / amax;
      weights_[i] = weights == nullptr ? 1 : weights[i];
    }
    for (int eight = 0; !shifts && eight < L.block / 8; ++eight) take_signs(eight);
  }

  /// Where the number of signs must be even, the value that minds least gets the wrong one.
  void take_signs(int eight) {
    float* targets = &targets_[8 * eight];
    const float* weights = &weights_[8 * eight];
    unsigned signs = 0;
    int cheapest = 0;
    for (int i = 0; i < 8; ++i) {
      signs |= (targets[i] < 0 ? 1U : 0U) << i;
      targets[i] = std::abs(targets[i]);
      if (weights[i] * targets[i] < weights[cheapest] * targets[cheapest]) cheapest = i;
    }
    if (flags == Flags::SevenOfEight && std::popcount(signs) % 2 == 1) {
      signs ^= 1U << cheapest;
      targets[cheapest] = -targets[cheapest];
    }
    block_.flags[eight] = flags == Flags::SevenOfEight ? signs & 0x7F : signs;
  }

  bool run(float amax) {
    std::array<float, groups> ideal;
    for (int group = 0; group < groups; ++group) ideal[group] = search(group);
    const float unit = std::ranges::max(ideal) / widest;
    Sums all;
    for (int group = 0; group < groups; ++group) {
      const float nearest = (ideal[group] * inverse_or_zero(unit) - 1) / 2;
      const auto first = static_cast<int>(round_to_even(clamp(nearest - 1, 0, top_sub - 2)));
      Choice best;
      for (int sub = first; sub < first + 3; ++sub) {
        const Choice choice = choose(group, unit * static_cast<float>(2 * sub + 1));
        if (choice.error >= best.error) continue;
        best = choice;
        block_.subs[group] = sub;
      }
      store(group, best);
      const auto factor = static_cast<float>(2 * block_.subs[group] + 1);
      all.products += factor * best.sums.products;
      all.squares += factor * factor * best.sums.squares;
    }
    const float scale = all.products / all.squares * amax * L.scale_divisor;
    if (!fits_half(scale)) return false;
    for (int i = 0; i < 4; ++i) block_.scale_nibbles[i] = float_to_half(scale) >> (4 * i) & 15;
    return true;
  }

  /// Around the scale that gives the levels the values' size, and up to one that clips nothing.
  [[nodiscard]] Scales wide_trials(int group) const {
    const float* targets = &targets_[group * L.group];
    float total = 0;
    float squares = 0;
    for (int i = 0; i < L.group; ++i) {
      total += weights_[group * L.group + i];
      squares += weights_[group * L.group + i] * targets[i] * targets[i];
    }
    const float size = std::sqrt(squares / total);
    const float low = 0.72F * size / typical_level;
    const float high = greater(1.9F * low, amax_of(targets, L.group) / table[level_count - 1]);
    constexpr int count = shifts ? scale_count : scale_count - 1;
    const float ratio = std::pow(high * inverse_or_zero(low), 1.0F / (count - 1));
    Scales scales{low};
    for (int i = 1; i < count; ++i) scales[i] = scales[i - 1] * ratio;
    // Values of one size fit the entry that has only the lowest level.
    if (!shifts) scales.back() = size / table[0];
    return scales;
  }

  /// Finds the group's candidates, and returns its best scale.
  float search(int group) {
    const Scales scales = wide_trials(group);
    typename Search::Levels levels;
    for (int code = 0; code < level_count; ++code) {
      for (int lane = 0; lane < trial_lanes; ++lane)
        levels[code][lane] = scales[lane % scale_count] * table[code + lane / scale_count * 8];
    }
    std::array<Sums, trial_lanes> totals{};
    for (int place = group * group_entries; place < (group + 1) * group_entries; ++place) {
      Search nearest;
      nearest.run(&targets_[place * entry_values], &weights_[place * entry_values], levels);
      auto& found = candidates_[place];
      for (int lane = 0; lane < trial_lanes; ++lane) {
        const int entry = nearest.entry(lane);
        const bool is_known = lane % scale_count > 0 && found[lane - 1].entry == entry;
        found[lane] = is_known ? found[lane - 1] : candidate(place, entry, lane / scale_count);
      }
      for (int lane = 0; lane < trial_lanes; ++lane) {
        const int other = flags == Flags::EachEight ? lane ^ scale_count : lane;
        totals[lane] += found[nearest.error(other) < nearest.error(lane) ? other : lane].sums;
      }
    }
    const Sums best = std::ranges::max(totals, {}, [](const Sums& it) {
      return it.products * std::abs(it.products) / it.squares;
    });
    return greater(best.products / best.squares, 0);
  }

  [[nodiscard]] Candidate candidate(int place, int entry, int flag) const {
    Candidate result{entry};
    for (int i = 0, at = place * entry_values; i < entry_values; ++i, ++at) {
      const float level = table[codebook_code<L.codebook>(entry, i) + 8 * flag];
      result.sums += {weights_[at] * level * targets_[at], weights_[at] * level * level};
    }
    return result;
  }

  /// The best candidates at a scale. With one flag for the group, all must come from its lanes.
  [[nodiscard]] Choice choose(int group, float scale) const {
    constexpr int together = flags == Flags::EachGroup ? scale_count : trial_lanes;
    Choice best;
    for (int first = 0; first < trial_lanes; first += together) {
      Choice choice;
      for (int i = 0; i < group_entries; ++i) {
        const auto& found = candidates_[group * group_entries + i];
        float least = infinity;
        for (int lane = first; lane < first + together; ++lane) {
          const float error = found[lane].sums.error(scale);
          choice.lanes[i] = error < least ? lane : choice.lanes[i];
          least = lesser(least, error);
        }
        choice.sums += found[choice.lanes[i]].sums;
      }
      choice.error = choice.sums.error(scale);
      if (choice.error < best.error) best = choice;
    }
    return best;
  }

  void store(int group, const Choice& choice) {
    for (int i = 0, place = group * group_entries; i < group_entries; ++i, ++place) {
      const int entry = candidates_[place][choice.lanes[i]].entry;
      block_.low_indices[place] = entry & 0xFF;
      block_.high_indices[place] = entry >> 8;
      if (shifts)
        block_.flags[flags == Flags::EachGroup ? group : place] = choice.lanes[i] / scale_count;
    }
  }

  CodebookBlock& block_;
  std::array<float, L.block> targets_;  // over the amax, and without the signs that flags give
  std::array<float, L.block> weights_;
  std::array<std::array<Candidate, trial_lanes>, L.block / entry_values> candidates_;
};

using FitBlock = bool (*)(const float* values, const float* weights, CodebookBlock& block);

constexpr auto fits = for_each_format([]<std::size_t Index>() -> FitBlock {
  constexpr Layout layout = format_specs[Index].layout;
  if constexpr (layout.family == Family::Codebook) {
    return &CodebookFit<layout>::fit;
  } else {
    return nullptr;
  }
});

}  // namespace

bool fit_codebook(const FormatSpec& spec, const float* values, const float* weights,
                  CodebookBlock& block) {
  return fits[&spec - format_specs.data()](values, weights, block);
}

}  // namespace packmul::quantizer
