#pragma once

// Rounds a row of activations to 8 bits, and predicts what that does to the result.

#include "kernels/energies.hpp"
#include "kernels/guard.hpp"

namespace packmul::PACKMUL_ISA {

/// For each lane, sums over the rounding errors times their inputs' norms.
struct LaneErrors {
  F32 rest_squares{};
  F32 rest{};
  F32 dominant{};
};

/// `span.scale` holds the reach on entry. The errors are in units of the span's scale.
PACKMUL_INLINE LaneErrors round_span(const float* values, InputNorms norms, int columns,
                                     Int8Span& span) {
  const float reach = span.scale;
  const float factor = reach > 0x1p-100F ? 127 / reach : 0;
  span.scale = reach / 127;
  LaneErrors even;
  LaneErrors odd;
  const auto rounded = [&](int column, LaneErrors& sums) PACKMUL_INLINE_LAMBDA {
    if (column >= columns) return U32{};
    const F32 exact = read<F32>(values + column) * factor;
    const U32 codes = round_to_int(exact);
    const F32 error = exact - to_floats(codes);
    const auto pairs = read<U32>(norms + column);
    const F32 rest = error * rest_of(pairs);
    sums.rest_squares = multiply_add(rest, rest, sums.rest_squares);
    sums.rest += rest;
    sums.dominant = multiply_add(error, dominant_of(pairs), sums.dominant);
    return codes;
  };
  for (int i = 0; i < columns; i += 4 * lanes) {
    const U32 first = rounded(i, even);
    const U32 second = rounded(i + lanes, odd);
    const U32 third = rounded(i + 2 * lanes, even);
    write(span.codes + i, narrow_to_bytes(first, second, third, rounded(i + 3 * lanes, odd)));
  }
  for (int i = (columns + vector_bytes - 1) & -vector_bytes; i < span_columns; i += vector_bytes)
    write(span.codes + i, U32{});
  return {even.rest_squares + odd.rest_squares, even.rest + odd.rest, even.dominant + odd.dominant};
}

/// The sums of a span's codes over runs of 16 columns or more.
class CodeRuns {
 public:
  PACKMUL_INLINE explicit CodeRuns(const Int8Span& span) {
    std::int64_t biased_eights[span_columns / 8];
    for (int i = 0; i < span_columns; i += vector_bytes)
      write(biased_eights + i / 8, sum_eight_bytes(read<U32>(span.codes + i) ^ 0x80808080U));
    PACKMUL_UNROLL
    for (int i = 0; i < span_columns / 16; ++i) {
      const auto sum = static_cast<int>(biased_eights[2 * i] + biased_eights[2 * i + 1]);
      before_[i + 1] = before_[i] + sum - 16 * 128;
    }
  }

  [[nodiscard]] PACKMUL_INLINE int total() const { return before_[span_columns / 16]; }

  /// Calls `visit(index, sum)` for each run. Their length is a power of two, up to a span.
  template <int Columns = 16, class Visit>
  PACKMUL_INLINE void for_each(int columns, Visit visit) const {
    if constexpr (Columns < span_columns) {
      if (columns > Columns) return for_each<2 * Columns>(columns, visit);
    }
    PACKMUL_UNROLL
    for (int i = 0; i < span_columns / Columns; ++i)
      visit(i, before_[(i + 1) * Columns / 16] - before_[i * Columns / 16]);
  }

 private:
  int before_[span_columns / 16 + 1] = {};
};

PACKMUL_INLINE void store_sums(const Rounding& rounding, const CodeRuns& runs, Int8Span& span) {
  auto* sums = reinterpret_cast<std::uint8_t*>(span.sums);
  if (const int factor = -rounding.zero; rounding.sums == CodeSums::ZeroPoint) {
    runs.for_each<step_columns>(rounding.group, [=](int i, int sum) PACKMUL_INLINE_LAMBDA {
      write(sums + 4 * i, factor * sum);
    });
  } else if (rounding.sums == CodeSums::Floats) {
    runs.for_each<step_columns>(step_columns, [=](int i, int sum) PACKMUL_INLINE_LAMBDA {
      write(sums + 4 * i, static_cast<float>(sum));
    });
  } else {
    runs.for_each(smaller(rounding.group, step_columns), [=](int i, int sum) PACKMUL_INLINE_LAMBDA {
      write(sums + 2 * i, static_cast<std::int16_t>(sum));
    });
  }
  span.total = -byte_bias * runs.total();
}

/// Of a row's rounded values, where the weights are rounded too.
struct RoundedSums {
  float sum = 0;
  float energy = 0;
  float exposure = 0;
};

/// `span.exposure` holds the span's energy on entry.
PACKMUL_INLINE void store_exposure(const Rounding& rounding, const CodeRuns& runs, Int8Span& span,
                                   RoundedSums& of_row) {
  int squares = 0;
  runs.for_each(rounding.scale_group,
                [&](int /*index*/, int sum) PACKMUL_INLINE_LAMBDA { squares += sum * sum; });
  const float chance = rounding.same_code_chance;
  of_row.sum += span.scale * static_cast<float>(runs.total());
  of_row.energy += span.exposure;
  span.exposure = (1 - smaller(chance, 1.0F)) * span.exposure +
                  chance * squared(span.scale) * static_cast<float>(squares);
  of_row.exposure += span.exposure;
}

inline float noise_of_levels(const RowToPrepare& row, const Rounding& rounding, InputNorms norms,
                             const RoundedSums& rounded) {
  if (rounding.level_error == 0 || rounded.energy == 0) return 0;
  const RowEnergy parts = weigh_row(row.values, norms, row.steps);
  const float energy = parts.rest + parts.dominant;
  return squared(rounding.level_error) * energy * (rounded.exposure / rounded.energy);
}

inline int prepare_int8(const RowToPrepare& row, const Rounding& rounding, InputNorms norms,
                        Outlier* outliers, int room, RowNoise& noise) {
  Guard guard(row, rounding);
  const int count = guard.strip(outliers, room);
  F32 rest{};
  F32 squared_sums{};
  F32 dominant{};
  for (std::int64_t index = 0; index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    if (count < 0) {
      __builtin_memset(&span, 0, sizeof span);
      continue;
    }
    for (int byte = 0; byte < row.upcoming_bytes; byte += 4 * line_bytes)
      prefetch<4 * line_bytes, Cache::Second>(row.upcoming, index * row.upcoming_bytes + byte);
    const std::int64_t first = index * span_columns;
    const LaneErrors errors = round_span(row.values + first, norms + first,
                                         steps_in_span(row.steps, index) * step_columns, span);
    const F32 sums = errors.rest * span.scale;
    rest = multiply_add(errors.rest_squares, splat(squared(span.scale)), rest);
    squared_sums = multiply_add(sums, sums, squared_sums);
    dominant = multiply_add(errors.dominant, splat(span.scale), dominant);
  }
  RoundedSums rounded;
  for (std::int64_t index = 0; count >= 0 && index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    const CodeRuns runs(span);
    store_sums(rounding, runs, span);
    if (rounding.same_code_chance > 0) store_exposure(rounding, runs, span, rounded);
  }
  // A lane's sum of n errors with the mean m has about their squares plus n (n - 1) m^2 for its
  // own.
  constexpr int others_in_lane = span_columns / lanes - 1;
  noise = {.rest = sum_of(rest),
           .of_means = larger(sum_of(squared_sums - rest), 0.0F) * (1.0F / others_in_lane),
           .dominant = squared(sum_of(dominant)),
           .of_levels = noise_of_levels(row, rounding, norms, rounded),
           .sum = rounded.sum,
           .exposure = rounded.exposure,
           .input = guard.energy()};
  return count;
}

}  // namespace packmul::PACKMUL_ISA
