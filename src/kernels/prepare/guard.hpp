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
    for (std::int64_t span = 0; span < spans_; ++span) energy_ += measure(span);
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
    if (is_even && noise(no_limit) <= gaussian_tolerance * (energy_ - untrusted)) return 0;
    for (std::int64_t span = 0; span < spans_; ++span) add_logarithms(span);
    const float most = most_noise();
    if (noise(no_limit) <= smaller(most, tolerance * (energy_ - untrusted))) return 0;

    const float budget = smaller(most, tolerance * trusted_energy());
    if (noise(no_limit) <= budget) return 0;
    float limit = __builtin_sqrtf(budget / step_columns);
    do {
      limit *= 0.8F;
    } while (noise(limit) > budget);
    return strip_above(limit, outliers, room);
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

  /// Notes the span's reach and amaxes, and returns its energy.
  float measure(std::int64_t span) {
    const float* values = row_.values + span * span_columns;
    Floats amaxes{};
    Floats pair_amaxes{};
    Floats energy{};
    Floats sizes{};
    for (int column = 0; column < columns_in(span); column += step_columns) {
      const Floats a = read_line<F32>(values + column);
      const Floats b = read_line<F32>(values + column + tile_rows);
      amaxes = each<larger_size>(amaxes, larger_magnitude(a, b));
      energy = energy + each<multiply_add>(a, a, b * b);
      sizes = sizes + (each<magnitude>(a) + each<magnitude>(b));
      if (!limit_pairs_) continue;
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

  /// A float's bits are close to its logarithm.
  void add_logarithms(std::int64_t span) {
    const float* values = row_.values + span * span_columns;
    Words logarithms{};
    Words zeros{};
    for (int column = 0; column < columns_in(span); column += tile_rows) {
      const Words bits = read_line<U32>(values + column) & 0x7FFFFFFFU;
      logarithms = logarithms + (bits >> logarithm_shift);
      zeros = zeros + ((bits - 1U) >> 31);
    }
    logarithms_ = logarithms_ + each<to_floats>(logarithms);
    zeros_ = zeros_ + zeros;
  }

  /// What the row's shape allows, whatever its ranks say. Its root mean square is 1.9 times its
  /// geometric mean if it is Gaussian, and 7 times if it is gated. Far above that, it is a crowd of
  /// outliers too large for ranks to find, over values that may be all that counts.
  [[nodiscard]] float most_noise() const {
    std::int64_t nonzero = columns();
    for (int i = 0; i < tile_rows; ++i) nonzero -= zeros_.part[i / lanes][i % lanes];
    if (nonzero == 0) return 0;
    const auto count = static_cast<float>(nonzero);
    const auto mean = static_cast<int>(sum_of_lanes(logarithms_) / count);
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

  /// In units of 1 / (12 * 127^2), if no reach were above `limit`.
  [[nodiscard]] float noise(float limit) const {
    float sum = 0;
    for (std::int64_t span = 0; span < spans_; ++span) {
      const float limited = smaller(reach(span), limit);
      sum += static_cast<float>(columns_in(span)) * limited * limited;
    }
    return sum;
  }

  /// The ninth largest magnitude or three times the 99th percentile, whichever is less; both
  /// rounded down to a quarter of an octave.
  [[nodiscard]] float cap() const {
    constexpr int bins = 128;
    constexpr int bin_shift = 21;
    const int top = as<int>(amax_) >> bin_shift;
    int counts[bins] = {};
    for (std::int64_t i = 0; i < spans_ * tile_rows; ++i) {
      ++counts[smaller(top - (as<int>(set_amaxes()[i]) >> bin_shift), bins - 1)];
    }
    const auto at_rank = [&](std::int64_t rank) {
      for (int bin = 0; bin < bins - 1; ++bin) {
        rank -= counts[bin];
        if (rank <= 0) return as<float>((top - bin) << bin_shift);
      }
      return 0.0F;
    };
    return smaller(at_rank(first_trusted), 3 * at_rank(one_percent()));
  }

  [[nodiscard]] float trusted_energy() const {
    const float cap = this->cap();
    Floats energy{};
    for (std::int64_t column = 0; column < columns(); column += step_columns) {
      const Floats a = read_line<F32>(row_.values + column);
      const Floats b = read_line<F32>(row_.values + column + tile_rows);
      const F32 most = splat(cap * cap);
      energy = energy + (each<smaller<F32>>(a * a, most) + each<smaller<F32>>(b * b, most));
    }
    return sum_of_lanes(energy) - (first_trusted - 1) * cap * cap;
  }

  /// What each value adds to the reach. The larger of a pair answers for their sum.
  [[nodiscard]] F32 reach_of(F32 values) const {
    const F32 size = magnitude(values);
    if (!limit_pairs_) return size;
    const F32 others = swap_neighbours(values);
    return size >= magnitude(others) ? larger(size, magnitude(values + others)) : size;
  }

  int strip_above(float limit, Outlier* outliers, int room) {
    int count = 0;
    for (std::int64_t span = 0; span < spans_; ++span) {
      if (reach(span) <= limit) continue;
      for (int step = 0; step < columns_in(span); step += step_columns) {
        const std::int64_t first = span * span_columns + step;
        unsigned found = 0;
        for (int i = 0; i < step_columns; i += lanes) {
          found |= lanes_greater(reach_of(read<F32>(row_.values + first + i)), splat(limit)) << i;
        }
        for (; found != 0; found &= found - 1) {
          if (count == room) return -1;
          const auto column = static_cast<std::int32_t>(first + __builtin_ctz(found));
          outliers[count++] = {0, column, row_.values[column]};
          row_.values[column] = 0;
        }
      }
      measure(span);
    }
    share_reaches();
    return count;
  }

  Floats sizes_{};
  Floats logarithms_{};
  Words zeros_{};
  RowToPrepare row_;
  std::int64_t spans_;
  bool limit_pairs_;
  int shared_spans_;
  float energy_ = 0;
  float amax_ = 0;
};

}  // namespace packmul::PACKMUL_ISA
