#pragma once

// GEMV and GEMM in float32 or bfloat16, on weights decoded to their exact values.

#include "kernels/decode/codes.hpp"
#include "kernels/floats/float_panel.hpp"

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
template <SumOrder Order, int Rows, bool Streams, class Columns>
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
    columns.template for_each<Streams>(
        step, [&](int column, const Floats& weights)
                  PACKMUL_INLINE_LAMBDA { add_column(dots, column, weights); });
  } else {
    Floats sums[Rows * chains];
    columns.template for_each_level<Streams>(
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

/// For few rows: decodes in registers.
template <Layout L, int Rows, int Tiles>
[[gnu::noinline]] void add_float_span(const Task& task, int first_row, int first_tile,
                                      std::int64_t span) {
  constexpr SumOrder order = sum_order<L>;
  constexpr int chains = order.chains;
  const int steps = steps_in_span(task.steps, span);
  SpanColumns<L> columns[Tiles];
  PACKMUL_UNROLL
  for (int tile = 0; tile < Tiles; ++tile)
    columns[tile].open(span_at<L>(task, first_tile + tile, span), steps);
  Floats dots[Tiles * Rows * chains];
  PACKMUL_UNROLL
  for (Floats& dot : dots) dot = {};

  const float* x =
      static_cast<const float*>(task.activations) + (span * task.rows + first_row) * span_columns;
  for (int step = 0; step < steps; ++step, x += step_columns) {
    PACKMUL_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      if (Tiles > 1) forget(x);
      add_float_step<order, Rows, Tiles == stream_tiles>(columns[tile], step, x,
                                                         dots + tile * Rows * chains);
    }
  }
  PACKMUL_UNROLL
  for (int i = 0; i < Tiles * Rows * chains; ++i) {
    add_line(sums_at(task, first_row + i / chains % Rows, first_tile + i / chains / Rows), dots[i]);
  }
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
  constexpr bool is_quick = L.family != Family::Codes || (has_small_floats<L> && L.code_bits == 8);
  constexpr bool has_room =
      Rows * line_parts <= 4 &&
      (sum_order<L>.chains == 1 || Rows * stream_tiles <= register_rows<sum_order<L>>);
  constexpr int tiles = is_quick && has_room ? stream_tiles : 1;
  for (int tile = 0; tile < task.tile_count; tile += tiles) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span)
      add_float_span<L, Rows, tiles>(task, 0, tile, span);
  }
}

/// A span of a few tiles, decoded into the cache. It takes one chain of sums after the other, which
/// leaves the registers to rows and tiles.
template <SumOrder Order>
class DecodedSpan {
 public:
  static constexpr int tiles = float_tile.tiles;

  template <Layout L>
  [[gnu::noinline]] void fill(Span<L> span, int steps, int slot) {
    SpanColumns<L> columns;
    columns.open(span, steps);
    for (int step = 0; step < steps; ++step) {
      const auto keep = [&](int column, const Floats& values) PACKMUL_INLINE_LAMBDA {
        values_[step * step_columns + column][slot] = values;
      };
      if constexpr (is_scaled) {
        columns.template for_each_level<false>(step, keep);
        for (int run = 0; run < step_runs; ++run)
          scales_[step * step_runs + run][slot] = columns.scale(step, run * run_columns);
      } else {
        columns.template for_each<false>(step, keep);
      }
    }
  }

  [[gnu::noinline]] void multiply(const Task& task, int first_tile, std::int64_t span) const {
    const int runs = steps_in_span(task.steps, span) * step_runs;
    const float* x = static_cast<const float*>(task.activations) + span * task.rows * span_columns;
    for_row_groups<float_tile.rows / (is_scaled ? 2 : 1)>(task.rows, [&]<int Rows>(int row) {
      for (int chain = 0; chain < Order.chains; ++chain)
        add_chain<Rows>(chain, runs, x + row * span_columns, sums_at(task, row, first_tile));
    });
  }

 private:
  static constexpr bool is_scaled = Order.scaled_columns != 0;
  static constexpr int run_columns = is_scaled ? Order.scaled_columns : step_columns;
  static constexpr int step_runs = step_columns / run_columns;

  template <int Rows>
  [[gnu::noinline]] void add_chain(int chain, int runs, const float* x, float* sums) const {
    Floats dots[Rows * tiles];
    Floats of_run[Rows * tiles];
    Floats* const inner = is_scaled ? of_run : dots;
    PACKMUL_UNROLL
    for (Floats& dot : dots) dot = {};
    for (int run = 0; run < runs; ++run) {
      PACKMUL_UNROLL
      for (Floats& sum : of_run) sum = {};
#pragma GCC unroll 4
      for (std::ptrdiff_t i = 0; i < run_columns; i += Order.chains) {
        const std::ptrdiff_t column = run * run_columns + chain + i;
        Floats weights[tiles];
        PACKMUL_UNROLL
        for (int tile = 0; tile < tiles; ++tile) weights[tile] = values_[column][tile];
        PACKMUL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const auto value = shared_word<F32>(x + row * span_columns + column);
          PACKMUL_UNROLL
          for (int tile = 0; tile < tiles; ++tile) {
            Floats& sum = inner[row * tiles + tile];
            sum = each<multiply_add_shared>(weights[tile], value, sum);
            pin_line(sum);
          }
        }
      }
      PACKMUL_UNROLL
      for (int i = 0; i < (is_scaled ? Rows * tiles : 0); ++i)
        dots[i] = each<multiply_add>(of_run[i], scales_[run][i % tiles], dots[i]);
    }
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i)
      add_line(sums + i / tiles * task_outputs + i % tiles * tile_rows, dots[i]);
  }

  Floats values_[span_columns][tiles];
  Floats scales_[span_steps * step_runs][tiles];
};

/// For more rows than one pass takes, in the order of that pass. A float format costs so little to
/// decode that each pass does it again.
template <Layout L>
void multiply_floats_in_passes(const Task& task) {
  using Decoded = DecodedSpan<sum_order<L>>;
  constexpr int tiles = L.family == Family::Codes ? Decoded::tiles : 1;
  for (int tile = 0; tile < task.tile_count; tile += tiles) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
      if constexpr (L.family == Family::Codes) {
        Decoded decoded;
        for (int slot = 0; slot < tiles; ++slot) {
          decoded.template fill<L>(span_at<L>(task, tile + slot, span),
                                   steps_in_span(task.steps, span), slot);
        }
        decoded.multiply(task, tile, span);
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
