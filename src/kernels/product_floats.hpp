#pragma once

// The product in float32 or bfloat16, on weights decoded to their exact values.

#include "kernels/decode.hpp"
#include "kernels/float_panel.hpp"

namespace packmul::PACKMUL_ISA {

/// The order in which few rows add up their products. It must not depend on their number.
struct SumOrder {
  /// Columns go to so many sums in turn, which hides the latency of a multiply-add.
  int chains;
  /// So many columns are summed before their scale is applied, which halves the multiplications.
  /// With 0, each weight is scaled.
  int scaled_columns;
};

template <Layout L>
inline constexpr SumOrder sum_order{
    .chains = larger(
        1, (L.family == Family::Codes && L.element == Element::Integers ? 4 : 2) / line_parts),
    .scaled_columns = L.element == Element::Integers ? 0 : group_columns<L>};

/// Adds a step to each row's chains.
template <SumOrder Order, int Rows, int Tiles, class Columns>
PACKMUL_INLINE void add_float_step(const Columns& columns, int step, const float* x, Floats* dots) {
  constexpr int chains = Order.chains;
  const auto add_column = [x](Floats* sums, int column,
                              const Floats& weights) PACKMUL_INLINE_LAMBDA {
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      Floats& sum = sums[row * chains + column % chains];
      sum = each<multiply_add_shared>(weights, shared_float(x[row * span_columns + column]), sum);
      pin_line(sum);
    }
  };
  if constexpr (Order.scaled_columns == 0) {
    columns.template for_each<Tiles>(
        step, [&](int column, const Floats& weights)
                  PACKMUL_INLINE_LAMBDA { add_column(dots, column, weights); });
  } else {
    Floats sums[Rows * chains];
    columns.template for_each_level<Tiles>(
        step, [&](int column, const Floats& levels) PACKMUL_INLINE_LAMBDA {
          PACKMUL_UNROLL
          for (int i = 0; i < Rows * chains; ++i) {
            if (column % Order.scaled_columns == 0) sums[i] = {};
          }
          add_column(sums, column, levels);
          if ((column + 1) % Order.scaled_columns != 0) return;
          PACKMUL_UNROLL
          for (int i = 0; i < Rows * chains; ++i)
            dots[i] = each<multiply_add>(sums[i], columns.scale(step, column), dots[i]);
        });
  }
}

/// Adds a span of some tiles, whose `columns` are open, to the sums of some rows.
template <SumOrder Order, int Rows, int Tiles, class Columns>
PACKMUL_INLINE void add_columns(const Columns* columns, const Task& task, int first_row,
                                int first_tile, std::int64_t span) {
  constexpr int chains = Order.chains;
  Floats dots[Tiles * Rows * chains];
  PACKMUL_UNROLL
  for (Floats& dot : dots) dot = {};

  const int steps = steps_in_span(task.steps, span);
  const float* x =
      static_cast<const float*>(task.activations) + (span * task.rows + first_row) * span_columns;
  for (int step = 0; step < steps; ++step, x += step_columns) {
    PACKMUL_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      if (Tiles > 1) forget(x);
      add_float_step<Order, Rows, Tiles>(columns[tile], step, x, dots + tile * Rows * chains);
    }
  }
  PACKMUL_UNROLL
  for (int i = 0; i < Tiles * Rows * chains; ++i) {
    add_line(sums_at(task, first_row + i / chains % Rows, first_tile + i / chains / Rows), dots[i]);
  }
}

/// For few rows: decodes in registers.
template <Layout L, int Rows, int Tiles>
[[gnu::noinline]] void add_float_span(const Task& task, int first_row, int first_tile,
                                      std::int64_t span) {
  SpanColumns<L> columns[Tiles];
  PACKMUL_UNROLL
  for (int tile = 0; tile < Tiles; ++tile)
    columns[tile].open(span_at<L>(task, first_tile + tile, span), steps_in_span(task.steps, span));
  add_columns<sum_order<L>, Rows, Tiles>(columns, task, first_row, first_tile, span);
}

/// So many rows have room in the registers for their sums with one tile.
template <SumOrder Order>
inline constexpr int register_rows = [] {
  const int sums = line_parts * Order.chains * (Order.scaled_columns == 0 ? 1 : 2);
  return larger(1, smaller(8, vector_registers * 3 / 4 / sums));
}();

template <Layout L, int Rows>
void multiply_few_floats(const Task& task) {
  // Only float formats decode fast enough to wait for memory.
  constexpr bool is_quick = L.family != Family::Codes ||
                            (has_small_floats<L> && L.code_bits == 8) ||
                            (stream_tiles == 2 && L.element != Element::Integers);
  constexpr bool has_room =
      Rows * line_parts <= 4 &&
      (sum_order<L>.chains == 1 || Rows * stream_tiles <= register_rows<sum_order<L>>);
  constexpr int tiles = is_quick && has_room ? stream_tiles : 1;
  for (int tile = 0; tile < task.tile_count; tile += tiles) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span)
      add_float_span<L, Rows, tiles>(task, 0, tile, span);
  }
}

/// A span of one tile, decoded into the cache. It then stands in for its `SpanColumns`.
template <SumOrder Order>
class DecodedColumns {
 public:
  template <Layout L>
  [[gnu::noinline]] void fill(Span<L> span, int steps) {
    SpanColumns<L> columns;
    columns.open(span, steps);
    for (int step = 0; step < steps; ++step) {
      const auto keep = [&](int column, const Floats& values)
                            PACKMUL_INLINE_LAMBDA { values_[step][column] = values; };
      if constexpr (Order.scaled_columns == 0) {
        columns.template for_each<1>(step, keep);
      } else {
        columns.template for_each_level<1>(step, keep);
        for (int half = 0; half < 2; ++half)
          scales_[step][half] = columns.scale(step, half * step_columns / 2);
      }
    }
  }

  [[gnu::noinline]] void multiply(const Task& task, int tile, std::int64_t span) const {
    for_row_groups<register_rows<Order>>(task.rows, [&]<int Rows>(int row) {
      add_columns<Order, Rows, 1>(this, task, row, tile, span);
    });
  }

  template <int Tiles, class Visit>
  PACKMUL_INLINE void for_each(int step, Visit visit) const {
    PACKMUL_UNROLL
    for (int column = 0; column < step_columns; ++column) {
      Floats values = values_[step][column];
      pin_line(values);
      visit(column, values);
    }
  }

  template <int Tiles, class Visit>
  PACKMUL_INLINE void for_each_level(int step, Visit visit) const {
    for_each<Tiles>(step, visit);
  }

  [[nodiscard]] PACKMUL_INLINE const Floats& scale(int step, int column) const {
    return scales_[step][2 * column / step_columns];
  }

 private:
  Floats values_[span_steps][step_columns];
  Floats scales_[span_steps][2];
};

/// For more rows than one pass takes, in the order of that pass. A float format costs so little to
/// decode that each pass does it again.
template <Layout L>
void multiply_floats_in_passes(const Task& task) {
  for (int tile = 0; tile < task.tile_count; ++tile) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
      if constexpr (L.family == Family::Codes) {
        DecodedColumns<sum_order<L>> columns;
        columns.template fill<L>(span_at<L>(task, tile, span), steps_in_span(task.steps, span));
        columns.multiply(task, tile, span);
      } else {
        for_row_groups<register_rows<sum_order<L>>>(task.rows, [&]<int Rows>(int row) {
          add_float_span<L, Rows, 1>(task, row, tile, span);
        });
      }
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
  if (task.rows <= batch_invariant_rows && !must_mask<L>(task))
    return multiply_floats_in_passes<L>(task);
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
