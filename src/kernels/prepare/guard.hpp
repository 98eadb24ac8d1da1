#pragma once

// The outlier guard: takes out of a row the few values that would make 8-bit rounding too coarse
// for the rest.
//
// A span is rounded in steps of reach / 127, so its noise has the energy n * reach^2 / (12 *
// 127^2). The guard bounds the row's noise by a share of its *trusted* energy: what is left when
// the largest values are capped, since those may meet weights of zero and add nothing to the
// result.

#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

class Guard {
 public:
  /// Leaves each span's reach in its `scale`, and its energy in its `exposure`.
  Guard(const RowToPrepare& row, const Rounding& rounding)
      : row_(row),
        spans_(span_count(row.steps)),
        limit_pairs_(rounding.limit_pairs),
        shared_spans_(rounding.shared_spans) {
    for (std::int64_t span = 0; span < spans_; ++span) {
      const float* values = row.values + span * span_columns;
      energy_ += measure(
          span, [=](int column) PACKMUL_INLINE_LAMBDA { return read_line<F32>(values + column); });
    }
    share_reaches();
    Floats amaxes{};
    for (std::int64_t span = 0; span < spans_; ++span) {
      amaxes = each<larger<F32>>(amaxes, read_line<F32>(set_amaxes() + span * tile_rows));
    }
    amax_ = largest_lane(amaxes);
  }

  [[nodiscard]] float energy() const { return energy_; }

  [[nodiscard]] float longest_reach() const {
    float most = 0;
    for (std::int64_t span = 0; span < spans_; ++span) most = larger(most, reach(span));
    return most;
  }

  /// Moves the outliers out of the row. Returns their number, or -1 if the row must run in float.
  int strip(Outlier* outliers, int room) {
    const bool squares_fit = energy_ < 0x1p100F && (amax_ > 0x1p-40F || amax_ == 0);
    if (!squares_fit) return -1;
    const float untrusted = static_cast<float>(one_percent()) * amax_ * amax_;
    // A Gaussian's mean magnitude is 0.8 of its root mean square. A crowd of outliers has less.
    const float sizes = sum_of_lanes(sizes_);
    const bool is_even = sizes * sizes > 0.5F * static_cast<float>(columns()) * energy_;
    const float unguarded = noise(splat(no_limit))[0];
    if (is_even && unguarded <= gaussian_tolerance * (energy_ - untrusted)) return 0;
    const Shape shape = measure_shape();
    const float most = most_noise(shape);
    if (unguarded <= smaller(most, tolerance * (energy_ - untrusted))) return 0;
    const float budget = smaller(most, tolerance * shape.trusted_energy);
    return unguarded <= budget ? 0 : strip_above(limit_for(budget), outliers, room);
  }

 private:
  /// The reach may be 6.5 times the trusted root mean square, which is 1.5% of error.
  static constexpr float tolerance = 6.5F * 6.5F;
  /// A Gaussian row has the tighter bound of 1.2%, and gets 1.0% once the dither has its room.
  static constexpr float gaussian_tolerance = 4.3F * 4.3F;
  static constexpr float most_spread = 10;
  static constexpr int logarithm_shift = 16;
  static constexpr float no_limit = 0x1p127F;
  /// The error contract's 8 outlier channels are never trusted, however short the row.
  static constexpr int first_trusted = 9;

  [[nodiscard]] std::int64_t columns() const { return row_.steps * step_columns; }
  [[nodiscard]] int columns_in(std::int64_t span) const {
    return steps_in_span(row_.steps, span) * step_columns;
  }
  [[nodiscard]] std::int64_t one_percent() const {
    return larger<std::int64_t>(first_trusted, columns() / 100);
  }
  /// The largest magnitude in each lane of each span. Ranking these stands in for ranking all
  /// values.
  [[nodiscard]] float* set_amaxes() const { return row_.values + columns(); }
  [[nodiscard]] Int8Span& prepared(std::int64_t span) const {
    return static_cast<Int8Span*>(row_.first_span)[span * row_.span_stride];
  }
  [[nodiscard]] float& reach(std::int64_t span) const { return prepared(span).scale; }

  /// Notes the span's reach and amaxes, and returns its energy. `kept(column)` gives a line.
  template <class Kept>
  PACKMUL_INLINE float measure(std::int64_t span, Kept kept) {
    Floats amaxes{};
    Floats pair_amaxes{};
    Floats energy{};
    Floats sizes{};
    for (int column = 0, end = columns_in(span); column < end; column += step_columns) {
      const Floats a = kept(column);
      const Floats b = kept(column + tile_rows);
      amaxes = each<larger_size>(amaxes, larger_magnitude(a, b));
      energy = energy + each<multiply_add>(a, a, b * b);
      sizes = sizes + (each<magnitude>(a) + each<magnitude>(b));
      if (has_vnni || !limit_pairs_) continue;
      const Floats pairs =
          larger_magnitude(a + each<swap_neighbours>(a), b + each<swap_neighbours>(b));
      pair_amaxes = each<larger<F32>>(pair_amaxes, pairs);
    }
    sizes_ = sizes_ + sizes;
    write_line(set_amaxes() + span * tile_rows, amaxes);
    reach(span) = largest_lane(each<larger<F32>>(amaxes, pair_amaxes));
    return prepared(span).exposure = sum_of_lanes(energy);
  }

  void share_reaches() {
    for (std::int64_t first = 0; shared_spans_ > 1 && first < spans_; first += shared_spans_) {
      const std::int64_t end = smaller(spans_, first + shared_spans_);
      float most = 0;
      for (std::int64_t span = first; span < end; ++span) most = larger(most, reach(span));
      for (std::int64_t span = first; span < end; ++span) reach(span) = most;
    }
  }

  struct Shape {
    float nonzero;
    /// Their sum. A float's bits are close to its logarithm.
    float logarithms;
    float trusted_energy;
  };

  [[nodiscard]] Shape measure_shape() const {
    const float cap = this->cap();
    Floats logarithms{};
    Floats energies[2] = {};
    Words nonzero{};
    for (std::int64_t span = 0; span < spans_; ++span) {
      const float* values = row_.values + span * span_columns;
      Words of_span{};
      for (int column = 0, end = columns_in(span); column < end; column += step_columns) {
        const Words a = read_line<U32>(values + column) & 0x7FFFFFFFU;
        const Words b = read_line<U32>(values + column + tile_rows) & 0x7FFFFFFFU;
        of_span = of_span + ((a + b) >> logarithm_shift);
        nonzero = nonzero + (each<smaller<U32>>(a, splat(1U)) + each<smaller<U32>>(b, splat(1U)));
        energies[0] = each<add_capped_square>(energies[0], a, splat(cap));
        energies[1] = each<add_capped_square>(energies[1], b, splat(cap));
      }
      logarithms = logarithms + each<to_floats>(of_span);
    }
    return {sum_of_lanes(each<to_floats>(nonzero)), sum_of_lanes(logarithms),
            sum_of_lanes(energies[0] + energies[1]) - (first_trusted - 1) * cap * cap};
  }

  PACKMUL_INLINE static F32 add_capped_square(F32 sums, U32 sizes, F32 cap) {
    const F32 capped = as<F32>(smaller(sizes, as<U32>(cap)));
    return multiply_add(capped, capped, sums);
  }

  /// What the row's shape allows, whatever its ranks say. Its root mean square is 1.9 times its
  /// geometric mean if it is Gaussian, and 7 times if it is gated. Far above that, it is a crowd of
  /// outliers too large for ranks to find, over values that may be all that counts.
  [[nodiscard]] float most_noise(const Shape& shape) const {
    const float count = shape.nonzero;
    if (count == 0) return 0;
    const auto mean = static_cast<int>(shape.logarithms / count);
    const auto typical = as<float>(mean << logarithm_shift);
    const float typical_energy = count * typical * typical;
    const bool is_gaussian = count > 0.9F * static_cast<float>(columns()) &&
                             energy_ < 2.6F * 2.6F * typical_energy &&
                             count * amax_ * amax_ < 5.5F * 5.5F * energy_;
    return is_gaussian ? gaussian_tolerance * energy_
                       : tolerance * most_spread * most_spread * typical_energy;
  }

  /// Of values without a sign. Comparing their bits is quicker.
  PACKMUL_INLINE static F32 larger_size(F32 a, F32 b) {
    return as<F32>(larger(as<I32>(a), as<I32>(b)));
  }

  PACKMUL_INLINE static Floats larger_magnitude(const Floats& a, const Floats& b) {
    return each<larger_size>(each<magnitude>(a), each<magnitude>(b));
  }

  /// In units of 1 / (12 * 127^2), if no reach were above a lane's limit.
  [[nodiscard]] PACKMUL_INLINE F32 noise(F32 limits) const {
    F32 sums{};
    for (std::int64_t span = 0; span < spans_; ++span) {
      const F32 limited = smaller(splat(reach(span)), limits);
      sums += static_cast<float>(columns_in(span)) * limited * limited;
    }
    return sums;
  }

  /// The first of a falling series that keeps the noise within the budget.
  [[nodiscard]] float limit_for(float budget) const {
    F32 shares{};
    float share = 1;
    PACKMUL_UNROLL
    for (int i = 0; i < lanes; ++i) shares[i] = share *= 0.8F;
    for (float start = __builtin_sqrtf(budget / step_columns);; start *= share) {
      const F32 limits = shares * start;
      const int too_large = __builtin_ctz(~lanes_greater(noise(limits), splat(budget)));
      if (too_large < lanes) return limits[too_large];
    }
  }

  /// The ninth largest magnitude or three times the 99th percentile, whichever is less; both
  /// rounded down to a quarter of an octave.
  [[nodiscard]] float cap() const {
    constexpr int bins = 128;
    constexpr int bin_shift = 21;
    const int top = as<int>(amax_) >> bin_shift;
    // Each lane counts the amaxes that reach its bin, which is quicker than a histogram.
    const auto ranks = static_cast<float>(one_percent());
    float ninth = -1;
    for (int first = 0; first < bins; first += lanes) {
      const I32 floors = (top - first - as<I32>(lane_indices())) << bin_shift;
      I32 counts[4] = {};
      for (std::int64_t i = 0; i < spans_ * tile_rows; i += 4) {
        PACKMUL_UNROLL
        for (int j = 0; j < 4; ++j) {
          counts[j] =
              as<I32>(broadcast_word(set_amaxes() + i + j)) >= floors ? counts[j] + 1 : counts[j];
        }
      }
      const F32 reached = to_floats(as<U32>(counts[0] + counts[1] + counts[2] + counts[3]));
      const auto at_rank = [&](float rank) {
        const int short_of = __builtin_ctz(~lanes_greater(splat(rank), reached));
        return short_of < lanes ? as<float>((top - first - short_of) << bin_shift) : -1;
      };
      ninth = larger(ninth, at_rank(first_trusted));
      if (const float percentile = at_rank(ranks); percentile >= 0)
        return smaller(ninth, 3 * percentile);
    }
    return 0;
  }

  /// What each value adds to the reach. The larger of a pair answers for their sum.
  [[nodiscard]] F32 reach_of(F32 values) const {
    const F32 size = magnitude(values);
    if (has_vnni || !limit_pairs_) return size;
    const F32 others = swap_neighbours(values);
    return size >= magnitude(others) ? larger(size, magnitude(values + others)) : size;
  }

  int strip_above(float limit, Outlier* outliers, int room) {
    int count = 0;
    for (std::int64_t span = 0; span < spans_; ++span) {
      if (reach(span) <= limit) continue;
      float* values = row_.values + span * span_columns;
      std::uint16_t marks[span_columns / tile_rows] = {};
      measure(span, [&](int column) PACKMUL_INLINE_LAMBDA {
        Floats line = read_line<F32>(values + column);
        unsigned found = 0;
        PACKMUL_UNROLL
        for (int i = 0; i < line_parts; ++i) {
          const F32 reaches = reach_of(line.part[i]);
          found |= lanes_greater(reaches, splat(limit)) << (i * lanes);
          line.part[i] = reaches > limit ? F32{} : line.part[i];
        }
        marks[column / tile_rows] = static_cast<std::uint16_t>(found);
        return line;
      });
      for (int first = 0; first < span_columns; first += 64) {
        for (auto found = read<std::uint64_t>(marks + first / tile_rows); found != 0;
             found &= found - 1) {
          if (count == room) return -1;
          const int column = first + __builtin_ctzll(found);
          outliers[count++] = {0, static_cast<std::int32_t>(span * span_columns + column),
                               values[column]};
          values[column] = 0;
        }
      }
    }
    share_reaches();
    return count;
  }

  Floats sizes_{};
  RowToPrepare row_;
  std::int64_t spans_;
  bool limit_pairs_;
  int shared_spans_;
  float energy_ = 0;
  float amax_ = 0;
};

}  // namespace packmul::PACKMUL_ISA
