#pragma once

// Rounds a row of activations to 8 bits, and predicts what that does to the result.

#include "kernels/energies.hpp"
#include "kernels/prepare/code_runs.hpp"
#include "kernels/prepare/guard.hpp"

namespace packmul::PACKMUL_ISA {

/// Returns each lane's error along the dominant direction, in units of the span's scale.
template <bool StoresCodes>
PACKMUL_INLINE F32 round_span(const float* values, const std::uint32_t* dither, float step,
                              int columns, Int8Span& span) {
  const float factor = span.scale > 0x1p-107F ? 1 / span.scale : 0;
  F32 even{};
  F32 odd{};
  const auto rounded = [&](int column, F32& sums) PACKMUL_INLINE_LAMBDA {
    if (column >= columns) return U32{};
    const auto words = read<U32>(dither + column);
    // Without the weight's half of the word, so that the codes serve any weight.
    const F32 exact =
        multiply_add(as<F32>(words & 0xFFFF0000U), splat(step), read<F32>(values + column)) *
        factor;
    const U32 codes = round_to_int(exact);
    sums = multiply_add(exact - to_floats(codes), dominant_of(words), sums);
    return codes;
  };
  for (int i = 0; i < columns; i += 4 * lanes) {
    const U32 first = rounded(i, even);
    const U32 second = rounded(i + lanes, odd);
    const U32 third = rounded(i + 2 * lanes, even);
    const U32 fourth = rounded(i + 3 * lanes, odd);
    if constexpr (StoresCodes) write(span.codes + i, narrow_to_bytes(first, second, third, fourth));
  }
  if constexpr (!StoresCodes) return even + odd;
  for (int i = (columns + vector_bytes - 1) & -vector_bytes; i < span_columns; i += vector_bytes)
    write(span.codes + i, U32{});
  return even + odd;
}

PACKMUL_INLINE void store_sums(const Rounding& rounding, const CodeRuns& runs, Int8Span& span) {
  if (const int factor = -rounding.zero; rounding.sums == CodeSums::ZeroPoint) {
    runs.for_each<step_columns>(rounding.group, [&](int i, FourI32 sums) PACKMUL_INLINE_LAMBDA {
      write(span.sums + 4 * i, factor * sums);
    });
  } else if (rounding.sums == CodeSums::Floats) {
    runs.for_each<step_columns>(step_columns, [&](int i, FourI32 sums) PACKMUL_INLINE_LAMBDA {
      write(span.sums + 4 * i, __builtin_convertvector(sums, FourF32));
    });
  } else {
    const int columns = smaller(rounding.group, step_columns);
    runs.for_each(columns, [&](int i, FourI32 sums) PACKMUL_INLINE_LAMBDA {
      write(span.sums + 2 * i, __builtin_convertvector(sums, FourI16));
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
  FourI32 squares{};
  runs.for_each(rounding.scale_group,
                [&](int /*index*/, FourI32 sums) PACKMUL_INLINE_LAMBDA { squares += sums * sums; });
  const float chance = rounding.same_code_chance;
  of_row.sum += span.scale * static_cast<float>(runs.total());
  of_row.energy += span.exposure;
  // A chance above a half stands for errors that reach beyond a scale's weights.
  span.exposure = (1 - smaller(chance, 0.5F)) * span.exposure +
                  chance * squared(span.scale) * static_cast<float>(sum_of_four(squares));
  of_row.exposure += span.exposure;
}

inline float noise_of_levels(const RowToPrepare& row, const Rounding& rounding, InputNorms norms,
                             const RowNoise& noise) {
  if (rounding.level_error == 0 || noise.rounded_energy == 0) return 0;
  Floats weighed{};
  for (std::int64_t column = 0; column < row.steps * step_columns; column += tile_rows) {
    weighed = each<add_weighed_square>(weighed, read_line<F32>(row.values + column),
                                       read_line<U32>(norms + column));
  }
  const float energy = sum_of_lanes(weighed);
  return squared(rounding.level_error) * energy * (noise.exposure / noise.rounded_energy);
}

/// Rounds a row whose spans have their scales, and notes what the errors do to one weight's result.
template <bool StoresCodes>
PACKMUL_INLINE void round_spans(const RowToPrepare& row, const Dither& dither, RowNoise& noise) {
  const float step = noise.step;
  const float inverse_step = step > 0x1p-107F ? 1 / step : 0;
  float rest = 0;
  float fourth_powers = 0;
  F32 dominant{};
  for (std::int64_t index = 0; index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    for (int byte = 0; StoresCodes && byte < row.upcoming_bytes; byte += 4 * line_bytes)
      prefetch<4 * line_bytes, Cache::Second>(row.upcoming, index * row.upcoming_bytes + byte);
    const std::int64_t first = index * span_columns;
    const F32 errors =
        round_span<StoresCodes>(row.values + first, dither.words + first, step,
                                steps_in_span(row.steps, index) * step_columns, span);
    dominant = multiply_add(errors, splat(span.scale), dominant);
    const float square = squared(span.scale * inverse_step);
    rest += square * dither.span_norms[2 * index];
    fourth_powers += squared(square) * dither.span_norms[2 * index + 1];
  }
  // The square of a uniform error has the mean 1 / 12 and the variance 1 / 180.
  noise.rest = rest * (1.0F / 12);
  noise.rest_variance = fourth_powers * (1.0F / 180);
  noise.dominant = squared(sum_of(dominant));
}

inline int prepare_int8(const RowToPrepare& row, const Rounding& rounding, const Dither& dither,
                        InputNorms norms, Outlier* outliers, int room, RowNoise& noise) {
  Guard guard(row, rounding);
  const int count = guard.strip(outliers, room);
  const float step = count < 0 ? 0 : guard.longest_reach() * (1.0F / 127);
  const float headroom = (rounding.limit_pairs ? 2.0F : 1.0F) * dither.amax * step;
  for (std::int64_t index = 0; index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    if (count < 0) {
      __builtin_memset(&span, 0, sizeof span);
      continue;
    }
    // Under this floor, a quiet span's noise would not cover what rounded weights do to the dither.
    span.scale = larger((span.scale + headroom) * (1.0F / 127), step / 16);
  }
  noise.step = step;
  if (count < 0) return count;
  round_spans<true>(row, dither, noise);
  RoundedSums rounded;
  for (std::int64_t index = 0; index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    const CodeRuns runs(span);
    store_sums(rounding, runs, span);
    if (rounding.same_code_chance > 0) store_exposure(rounding, runs, span, rounded);
  }
  noise.sum = rounded.sum;
  noise.exposure = rounded.exposure;
  noise.rounded_energy = rounded.energy;
  noise.input = guard.energy();
  noise.of_levels = noise_of_levels(row, rounding, norms, noise);
  return count;
}

inline void predict_int8(const RowToPrepare& row, const Rounding& rounding, const Dither& dither,
                         InputNorms norms, RowNoise& noise) {
  round_spans<false>(row, dither, noise);
  noise.of_levels = noise_of_levels(row, rounding, norms, noise);
}

inline void start_sums(const float* values, const float* factors, int rows, float* sums) {
  Floats lines[task_tiles];
  PACKMUL_UNROLL
  for (int tile = 0; tile < task_tiles; ++tile)
    lines[tile] = read_line<F32>(values + tile * tile_rows);
  for (int row = 0; row < rows; ++row, sums += task_outputs) {
    const float factor = factors[row];
    PACKMUL_UNROLL
    for (int tile = 0; tile < task_tiles; ++tile)
      write_line(sums + tile * tile_rows, lines[tile] * factor);
  }
}

}  // namespace packmul::PACKMUL_ISA
