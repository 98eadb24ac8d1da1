#pragma once

// The product in float32 or bfloat16, on weights decoded to their exact values.

#include "kernels/decode.hpp"
#include "kernels/float_panel.hpp"

namespace packmul::PACKMUL_ISA {

/// Adds a step to `Chains` sums for each row.
template <Layout L, int Rows, int Tiles, int Chains>
PACKMUL_INLINE void add_float_step(const SpanColumns<L>& columns, int step, const float* x,
                                   Floats* dots) {
  const auto add_column = [x](Floats* sums, int column,
                              const Floats& weights) PACKMUL_INLINE_LAMBDA {
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats& sum = sums[row * Chains + column % Chains];
      sum = each<multiply_add_shared>(weights, shared_float(x[row * span_columns + column]), sum);
      pin_line(sum);
    }
  };
  if constexpr (L.element == Element::Integers) {
    columns.template for_each<Tiles>(
        step, [&](int column, const Floats& weights)
                  PACKMUL_INLINE_LAMBDA { add_column(dots, column, weights); });
  } else {
    // Scaling a group's sums, and not each level, halves the multiplications.
    Floats sums[Rows * Chains];
    columns.template for_each_level<Tiles>(
        step, [&](int column, const Floats& levels) PACKMUL_INLINE_LAMBDA {
          PACKMUL_UNROLL
          for (int i = 0; i < Rows * Chains; ++i) {
            if (column % group_columns<L> == 0) sums[i] = {};
          }
          add_column(sums, column, levels);
          if ((column + 1) % group_columns<L> != 0) return;
          PACKMUL_UNROLL
          for (int i = 0; i < Rows * Chains; ++i)
            dots[i] = each<multiply_add>(sums[i], columns.scale(step, column), dots[i]);
        });
  }
}

/// For few rows: decodes in registers.
template <Layout L, int Rows, int Tiles>
[[gnu::noinline]] void add_float_span(const Task& task, int first_row, int first_tile,
                                      std::int64_t span) {
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int in_flight = L.element == Element::Integers ? 4 : 2;
  constexpr int chains = Tiles > 2 ? 1 : (larger(1, in_flight / line_parts) + Rows - 1) / Rows;
  const int steps = steps_in_span(task.steps, span);
  SpanColumns<L> columns[Tiles];
  Floats dots[Tiles * Rows * chains];
  PACKMUL_UNROLL
  for (int tile = 0; tile < Tiles; ++tile)
    columns[tile].open(span_at<L>(task, first_tile + tile, span), steps);
  PACKMUL_UNROLL
  for (Floats& dot : dots) dot = {};

  const float* x =
      static_cast<const float*>(task.activations) + (span * task.rows + first_row) * span_columns;
  for (int step = 0; step < steps; ++step, x += step_columns) {
    PACKMUL_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      if (Tiles > 1) forget(x);
      add_float_step<L, Rows, Tiles, chains>(columns[tile], step, x, dots + tile * Rows * chains);
    }
  }
  PACKMUL_UNROLL
  for (int i = 0; i < Tiles * Rows * chains; ++i) {
    add_line(sums_at(task, first_row + i / chains % Rows, first_tile + i / chains / Rows), dots[i]);
  }
}

template <Layout L, int Rows>
void multiply_few_floats(const Task& task) {
  // Only float formats decode fast enough to wait for memory.
  constexpr bool is_quick = L.family != Family::Codes ||
                            (has_small_floats<L> && L.code_bits == 8) ||
                            (stream_tiles == 2 && L.element != Element::Integers);
  constexpr int tiles = is_quick && Rows * line_parts <= 4 ? stream_tiles : 1;
  for (int tile = 0; tile < task.tile_count; tile += tiles) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span)
      add_float_span<L, Rows, tiles>(task, 0, tile, span);
  }
}

/// A float format costs so little to decode that a few passes over a span beat storing a panel.
template <Layout L>
void multiply_floats_in_passes(const Task& task) {
  for (int tile = 0; tile < task.tile_count; ++tile) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
      for_row_groups<direct_float_rows>(
          task.rows, [&]<int Rows>(int row) { add_float_span<L, Rows, 1>(task, row, tile, span); });
    }
  }
}

/// A float format, or the other half of a step, may hold NaN or Inf beside the view, which zero
/// activations would not cancel.
template <Layout L>
PACKMUL_INLINE bool must_mask(const Task& task) {
  const bool may_differ = is_grouped<L> ? task.head.group % step_columns != 0 : holds_floats(L);
  return may_differ && task.columns_before + task.columns_after > 0;
}

template <Layout L>
void multiply_floats(const Task& task) {
  const std::int64_t spans = span_count(task.steps);
  // Decoding codes takes registers of its own.
  constexpr int direct_rows =
      L.family == Family::Codes ? smaller(direct_float_rows, 4 / line_parts) : direct_float_rows;
  if (task.rows <= direct_rows && !must_mask<L>(task)) {
    for_row_groups<direct_rows>(task.rows,
                                [&]<int Rows>(int /*row*/) { multiply_few_floats<L, Rows>(task); });
    return;
  }
  if constexpr (L.family != Family::Codes) {
    if (task.rows <= 4 * direct_rows && !must_mask<L>(task))
      return multiply_floats_in_passes<L>(task);
  }
  FloatPanel<1, multiply_add_shared> panel;
  for (std::int64_t span = 0; span < spans; ++span) {
    const int steps = steps_in_span(task.steps, span);
    panel.multiply(task, span, [&](int tile, int slot) {
      for_each_column<L>(span_at<L>(task, tile, span), steps,
                         [&](int step, int column, const Floats& weights) PACKMUL_INLINE_LAMBDA {
                           panel.words[step * step_columns + column][slot] = weights;
                         });
      if (!must_mask<L>(task)) return;
      for (int i = 0; span == 0 && i < task.columns_before; ++i) panel.words[i][slot] = {};
      for (int i = 1; span == spans - 1 && i <= task.columns_after; ++i) {
        panel.words[steps * step_columns - i][slot] = {};
      }
    });
  }
}

#if PACKMUL_HAS_BF16
/// Not for a task that `must_mask`.
template <Layout L>
void multiply_bfloats(const Task& task) {
  FloatPanel<2, add_dot_bfloats> panel;
  for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
    panel.multiply(task, span, [&](int tile, int slot) {
      Floats even{};
      for_each_column<L>(span_at<L>(task, tile, span), steps_in_span(task.steps, span),
                         [&](int step, int column, const Floats& weights) PACKMUL_INLINE_LAMBDA {
                           if (column % 2 == 0) {
                             even = weights;
                           } else {
                             panel.words[step * (step_columns / 2) + column / 2][slot] =
                                 each<pair_bfloats>(even, weights);
                           }
                         });
    });
  }
}
#endif

}  // namespace packmul::PACKMUL_ISA
