#pragma once

// The GEMM of `fast`: picks a GEMV or a panel by the number of rows, and adds the outliers.

#include "kernels/decode/expand.hpp"
#include "kernels/integers/gemv.hpp"
#include "kernels/integers/gemv_grouped.hpp"
#include "kernels/integers/gemv_wide.hpp"
#include "kernels/integers/rounded_panel.hpp"

namespace packmul::PACKMUL_ISA {

/// From this many rows on, unpacking or rounding a span once costs less than it saves.
template <Layout L>
PACKMUL_INLINE int panel_rows(const Task& task) {
  if (PACKMUL_HAS_NEON || task.use_amx) return 20;
  return has_vnni ? many_rows / step_groups<L> : 9;
}

template <Layout L, int Rows, class Codes>
PACKMUL_INLINE void add_rows(Codes codes, const OpenSpan<L>* spans, int steps, const Int8Span* x,
                             float* sums) {
  if constexpr (is_grouped<L>) {
    add_grouped_span<L, Rows>(codes, spans, steps, x, sums);
  } else if constexpr (has_wide_groups<L>) {
    add_wide_span<L, Rows>(codes, spans, steps, x, sums);
  } else {
    add_span<L, Rows>(codes, spans, steps, x, sums);
  }
}

/// Few rows wait mostly for memory, so they read whole tiles, `stream_tiles` side by side.
template <Layout L>
void multiply_streamed(const Task& task) {
  OpenSpan<L> spans[stream_tiles];
  for (int first = 0; first < task.tile_count; first += stream_tiles) {
    for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
      const int steps = steps_in_span(task.steps, span);
      for (int turn = 0; turn < stream_tiles; ++turn) {
        const int tile = stream_in_turn(turn);
        spans[tile].open(span_at<L>(task, first + tile, span), steps);
      }
      for_row_groups<direct_int8_rows>(task.rows, [&]<int Rows>(int row) {
        add_rows<L, Rows>(PackedCodes<L, true>{}, spans, steps, int8_span(task, span) + row,
                          sums_at(task, row, first));
      });
    }
  }
}

template <Layout L>
void add_packed_span(const Task& task, std::int64_t span) {
  const int steps = steps_in_span(task.steps, span);
  for (int tile = 0; tile < task.tile_count; ++tile) {
    OpenSpan<L> open;
    open.open(span_at<L>(task, tile, span), steps);
    for_row_groups<direct_int8_rows>(task.rows, [&]<int Rows>(int row) {
      add_rows<L, Rows>(PackedCodes<L, stream_tiles == 1>{}, &open, steps,
                        int8_span(task, span) + row, sums_at(task, row, tile));
    });
  }
}

/// `quads` has each tile's codes, a byte each.
template <Layout L>
void add_unpacked(const Task& task, std::int64_t span, const Words* const (&quads)[task_tiles]) {
  const int steps = steps_in_span(task.steps, span);
  OpenSpan<L> spans[task_tiles];
  for (int tile = 0; tile < task.tile_count; ++tile)
    spans[tile].open(span_at<L>(task, tile, span), steps);
  for_row_groups<direct_int8_rows>(task.rows, [&]<int Rows>(int row) {
    const Int8Span* x = int8_span(task, span) + row;
    for (int tile = 0; tile < task.tile_count; ++tile) {
      constexpr int share = Rows * sizeof(Int8Span) / task_tiles;
      prefetch<share>(x + Rows, tile * std::size_t{share});
      PACKMUL_UNROLL
      for (int i = 0; i < Rows; ++i) prefetch<line_bytes>(sums_at(task, row + i, tile), 0);
      add_rows<L, Rows>(UnpackedCodes{quads[tile]}, spans + tile, steps, x,
                        sums_at(task, row, tile));
    }
  });
}

template <Layout L>
void add_unpacked_span(const Task& task, std::int64_t span) {
  const int steps = steps_in_span(task.steps, span);
  Words quads[task_tiles][span_steps * step_quads];
  for (int tile = 0; tile < task.tile_count; ++tile) {
    const std::uint8_t* bytes = span_at<L>(task, tile, span);
    for (int step = 0; step < steps; ++step) {
      const auto lines = PackedCodes<L, false>::begin(bytes, step);
      PACKMUL_UNROLL
      for (int i = 0; i < step_quads; ++i) quads[tile][step * step_quads + i] = lines.quad(i);
    }
  }
  add_unpacked<L>(task, span, {quads[0], quads[1], quads[2], quads[3]});
}

/// Rounds the span's exact values. Where that loses too much, a second pass adds what it lost.
template <Layout L>
void add_decoded(const Task& task, std::int64_t span) {
  RoundedPanel panel;
  for (int pass = 0; pass < 2; ++pass) {
    const bool suffices = panel.fill_decoded<L>(task, span, pass == 1);
    panel.multiply(task, span);
    if (suffices) return;
  }
}

/// False if it left the span undone.
template <Layout L>
bool add_panel(const Task& task, std::int64_t span) {
  if constexpr (is_grouped<L> && L.code_bits == 8) {
    // Their codes may fill half of the range, or lie off its middle. Decoding them costs more.
    if (!has_vnni || task.rows < many_rows) return false;
    add_decoded<L>(task, span);
  } else if constexpr (has_vnni) {
    // Under so wide a scale, nf4's levels in bytes leave no room for more error.
    if (is_grouped<L> && L.has_table && task.head.group > span_columns) return false;
    RoundedPanel panel;
    if (!panel.fill<L>(task, span)) return false;
    panel.multiply(task, span);
  } else {
    add_unpacked_span<L>(task, span);
  }
  return true;
}

template <Layout L>
void multiply_int8(const Task& task) {
  if (stream_tiles == 1 ? task.rows < panel_rows<L>(task) : task.rows <= direct_int8_rows)
    return multiply_streamed<L>(task);
  for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
    if (task.rows < panel_rows<L>(task) || !add_panel<L>(task, span))
      add_packed_span<L>(task, span);
  }
}

/// For many rows, and levels that no byte holds.
template <Layout L>
void multiply_rounded(const Task& task) {
  for (std::int64_t span = 0; span < span_count(task.steps); ++span) add_decoded<L>(task, span);
}

/// Outliers meet the exact weights: a rounded weight's error would be multiplied by their size.
template <Layout L>
void add_outliers(const Task& given, const Outlier* outliers, std::int64_t count) {
  const Task task = given;  // a copy, which the stores below cannot be taken to change
  for (const Outlier* end = outliers + count; outliers < end;) {
    const auto column = static_cast<unsigned>(outliers->column - task.first_column);
    const auto in_span = static_cast<int>(column % span_columns);
    Floats weights[task_tiles];
    PACKMUL_UNROLL
    for (int tile = 0; tile < task_tiles; ++tile) {
      weights[tile] = read_column<L>(span_at<L>(task, tile, column / span_columns), in_span);
    }
    for (const int same = outliers->column; outliers < end && outliers->column == same;
         ++outliers) {
      float* sums = sums_at(task, outliers->row, 0);
      const F32 value = splat(outliers->value);
      PACKMUL_UNROLL
      for (int tile = 0; tile < task_tiles; ++tile)
        add_product(sums + tile * tile_rows, weights[tile], value);
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
