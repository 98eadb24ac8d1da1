#pragma once

// The `fast` product: picks a kernel by the number of rows, and adds the outliers.

#include "kernels/rounded_panel.hpp"
#include "kernels/span_int8.hpp"

namespace packmul::PACKMUL_ISA {

/// From this many rows on, unpacking or rounding a span once costs less than it saves.
inline constexpr int panel_rows = has_vnni ? 48 : direct_int8_rows + 1;

PACKMUL_INLINE const Int8Span* int8_span(const Task& task, std::int64_t span) {
  return static_cast<const Int8Span*>(task.activations) + span * task.rows;
}

template <Layout L>
void add_packed_span(const Task& task, int tile, std::int64_t span) {
  const PackedCodes<L> codes{span_at<L>(task, tile, span)};
  const int steps = steps_in_span(task.steps, span);
  SpanScales<L> scales;
  scales.read(codes.span, steps);
  for_row_groups<direct_int8_rows>(task.rows, [&]<int Rows>(int row) {
    add_span<L, Rows>(codes, scales, steps, int8_span(task, span) + row, sums_at(task, row, tile));
  });
}

template <Layout L>
void add_unpacked_spans(const Task& task, std::int64_t span) {
  const int steps = steps_in_span(task.steps, span);
  SpanScales<L> scales[task_tiles];
  Words quads[task_tiles][span_steps * step_quads];
  for (int tile = 0; tile < task.tile_count; ++tile) {
    const PackedCodes<L> codes{span_at<L>(task, tile, span)};
    scales[tile].read(codes.span, steps);
    for (int step = 0; step < steps; ++step) {
      codes.begin_step(step);
      PACKMUL_UNROLL
      for (int i = 0; i < step_quads; ++i) quads[tile][step * step_quads + i] = codes.quad(step, i);
    }
  }
  for_row_groups<direct_int8_rows>(task.rows, [&]<int Rows>(int row) {
    for (int tile = 0; tile < task.tile_count; ++tile) {
      add_span<L, Rows>(UnpackedCodes{quads[tile]}, scales[tile], steps,
                        int8_span(task, span) + row, sums_at(task, row, tile));
    }
  });
}

template <Layout L>
void add_rounded_spans(const Task& task, std::int64_t span) {
  RoundedPanel panel;
  if (panel.fill<L>(task, span)) return panel.multiply(task, int8_span(task, span));
  for (int tile = 0; tile < task.tile_count; ++tile) add_packed_span<L>(task, tile, span);
}

template <Layout L>
void multiply_int8(const Task& task) {
  const std::int64_t spans = span_count(task.steps);
  if (task.rows < panel_rows) {
    // Tile by tile, so that memory is read in one stream.
    for (int tile = 0; tile < task.tile_count; ++tile) {
      for (std::int64_t span = 0; span < spans; ++span) add_packed_span<L>(task, tile, span);
    }
    return;
  }
  for (std::int64_t span = 0; span < spans; ++span) {
    if constexpr (has_vnni) {
      add_rounded_spans<L>(task, span);
    } else {
      add_unpacked_spans<L>(task, span);
    }
  }
}

/// Outliers meet the exact weights: a rounded weight's error would be multiplied by their size.
template <Layout L>
void add_outliers(const Task& task, const Outlier* outliers, std::int64_t count) {
  Affine groups[task_tiles] = {};
  unsigned decoded_group = ~0U;
  for (std::int64_t i = 0; i < count; ++i) {
    const Outlier outlier = outliers[i];
    const auto column = static_cast<unsigned>(outlier.column);
    const auto in_span = static_cast<int>(column % span_columns);
    if (column / L.group != decoded_group) {
      decoded_group = column / L.group;
      for (int tile = 0; tile < task.tile_count; ++tile) {
        groups[tile] =
            read_affine<L>(span_at<L>(task, tile, column / span_columns), in_span / L.group);
      }
    }
    for (int tile = 0; tile < task.tile_count; ++tile) {
      const std::uint8_t* step =
          step_at<L>(span_at<L>(task, tile, column / span_columns), in_span / step_columns);
      const Floats codes = byte_to_floats(read_codes<L>(step, in_span / 4 % step_quads), in_span);
      const Floats weights = each<multiply_add>(codes, groups[tile].scale, groups[tile].offset);
      add_product(sums_at(task, outlier.row, tile), weights, splat(outlier.value));
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
