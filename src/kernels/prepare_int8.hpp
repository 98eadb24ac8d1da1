#pragma once

// Rounds a row of activations to 8 bits.

#include "kernels/guard.hpp"

namespace packmul::PACKMUL_ISA {

/// `span.scale` holds the reach on entry.
inline void round_span(const float* values, int columns, Int8Span& span) {
  const float reach = span.scale;
  const float factor = reach > 0x1p-100F ? 127 / reach : 0;
  span.scale = reach / 127;
  const auto rounded = [&](int column) {
    return column < columns ? round_to_int(read<F32>(values + column) * factor) : U32{};
  };
  for (int i = 0; i < span_columns; i += 4 * lanes) {
    write(span.codes + i, narrow_to_bytes(rounded(i), rounded(i + lanes), rounded(i + 2 * lanes),
                                          rounded(i + 3 * lanes)));
  }
}

inline void sum_codes(const Rounding& rounding, Int8Span& span) {
  std::int64_t biased_eights[span_columns / 8];
  for (int i = 0; i < span_columns; i += vector_bytes) {
    write(biased_eights + i / 8, sum_eight_bytes(read<U32>(span.codes + i) ^ 0x80808080U));
  }
  const auto sixteen = [&](int index) {
    return static_cast<int>(biased_eights[2 * index] + biased_eights[2 * index + 1]) - 16 * 128;
  };
  auto* sums = reinterpret_cast<std::uint8_t*>(span.sums);
  int total = 0;
  int groups = 0;
  int before_group = 0;
  for (int step = 0; step < span_steps; ++step) {
    const int first = sixteen(2 * step);
    const int sum = first + sixteen(2 * step + 1);
    total += sum;
    if (rounding.sums == CodeSums::ZeroPoint) {
      const int end = (step + 1) * step_columns;
      if ((end & (rounding.group - 1)) != 0) continue;
      write(sums + 4 * groups++, -rounding.zero * (total - before_group));
      before_group = total;
    } else if (rounding.sums == CodeSums::Floats) {
      write(sums + 4 * step, static_cast<float>(sum));
    } else if (rounding.group == step_columns) {
      write(sums + 2 * step, static_cast<std::int16_t>(sum));
    } else {
      write(sums + 4 * step, static_cast<std::int16_t>(first));
      write(sums + 4 * step + 2, static_cast<std::int16_t>(sum - first));
    }
  }
  span.total = -byte_bias * total;
}

inline int prepare_int8(const RowToPrepare& row, const Rounding& rounding, Outlier* outliers,
                        int room) {
  const int count = Guard(row, rounding).strip(outliers, room);
  for (std::int64_t index = 0; index < span_count(row.steps); ++index) {
    Int8Span& span = static_cast<Int8Span*>(row.first_span)[index * row.span_stride];
    if (count < 0) {
      __builtin_memset(&span, 0, sizeof span);
      continue;
    }
    for (int byte = 0; byte < row.upcoming_bytes; byte += 4 * line_bytes)
      prefetch<4 * line_bytes, Cache::Second>(row.upcoming, index * row.upcoming_bytes + byte);
    round_span(row.values + index * span_columns, steps_in_span(row.steps, index) * step_columns,
               span);
    sum_codes(rounding, span);
  }
  return count;
}

}  // namespace packmul::PACKMUL_ISA
