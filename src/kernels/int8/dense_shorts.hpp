#pragma once

// Dense int8 times any uint8 without VNNI. Pairs of bytes would saturate, so it multiplies int16.

#include "kernels/int8/interface.hpp"
#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

template <int Rows>
[[gnu::noinline]] void add_short_span(const std::uint8_t* lines, int quads, const ShortSpan* x,
                                      float* sums) {
  Words dots[Rows];
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) dots[row] = filled(splat(x[row].total));
  for (std::ptrdiff_t quad = 0; quad < quads; ++quad, lines += line_bytes) {
    prefetch<line_bytes>(lines, span_columns * tile_rows);
    prefetch<line_bytes>(x + Rows, quad * line_bytes);
    PACKMUL_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      Words weights;
      PACKMUL_UNROLL
      for (int part = 0; part < line_parts; ++part) {
        const auto pairs = read<U16>(lines + part * vector_bytes);
        weights.part[part] = as<U32>(odd == 1 ? pairs >> 8 : pairs & 0xFF);
      }
      pin_line(weights);
      PACKMUL_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const U32 two = broadcast_word(x[row].codes + 4 * quad + 2 * odd);
        dots[row] = each<add_dot_shorts>(dots[row], weights, two);
        pin_line(dots[row]);
      }
    }
  }
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row)
    add_line(sums + row * task_outputs, each<to_floats>(dots[row]));
}

inline void multiply_shorts(const Task& task) {
  for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
    const auto* x = static_cast<const ShortSpan*>(task.activations) + span * task.rows;
    const std::uint8_t* lines = task.tiles + span * span_columns * tile_rows;
    const int quads = steps_in_span(task.steps, span) * step_quads;
    for_row_groups<5>(task.rows, [&]<int Rows>(int row) {
      for (int tile = 0; tile < task.tile_count; ++tile)
        add_short_span<Rows>(lines + tile * task.tile_stride, quads, x + row,
                             sums_at(task, row, tile));
    });
  }
}

}  // namespace packmul::PACKMUL_ISA
