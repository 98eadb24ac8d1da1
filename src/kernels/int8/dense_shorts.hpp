#pragma once

// Dense int8 times any uint8 without VNNI. Pairs of bytes would saturate, so it works in int16.
//
// Winograd's inner product, x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1, trades half of the
// multiplications for additions, which more of the processor's ports can do.

#include "kernels/int8/interface.hpp"
#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE U32 even_bytes(U32 bytes) { return as<U32>(as<U16>(bytes) & 0xFF); }
PACKMUL_INLINE U32 odd_bytes(U32 bytes) { return as<U32>(as<U16>(bytes) >> 8); }

/// The first rows to meet a span also find the sum of its `w0 w1`, which the others reuse.
template <int Rows, bool First>
[[gnu::noinline]] void add_short_span(const std::uint8_t* lines, int quads, const ShortSpan* x,
                                      Words& weight_pairs, float* sums) {
  Words dots[Rows];
  Words pairs{};
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) dots[row] = filled(splat(x[row].total));
#pragma GCC unroll 2
  for (std::ptrdiff_t quad = 0; quad < quads; ++quad, lines += line_bytes) {
    if (First) prefetch<line_bytes>(lines, span_columns * tile_rows);
    prefetch<line_bytes>(x + Rows, quad * line_bytes);
    Words even = each<even_bytes>(read_line<U32>(lines));
    Words odd = each<odd_bytes>(read_line<U32>(lines));
    pin_line(even);
    pin_line(odd);
    if (First) pairs = each<add_dot_shorts>(pairs, even, odd);
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const U32 x_even = broadcast_word(x[row].codes + 4 * quad);
      const U32 x_odd = broadcast_word(x[row].codes + 4 * quad + 2);
      PACKMUL_UNROLL
      for (int part = 0; part < line_parts; ++part) {
        U32& dot = dots[row].part[part];
        dot = add_dot_shorts(dot, add_shorts(x_even, odd.part[part]),
                             add_shorts(x_odd, even.part[part]));
        pin(dot);
      }
    }
  }
  if (First) weight_pairs = pairs;
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row)
    add_line(sums + row * task_outputs, each<to_floats>(dots[row] - weight_pairs));
}

inline void multiply_shorts(const Task& task) {
  for (std::int64_t span = 0; span < span_count(task.steps); ++span) {
    const auto* x = static_cast<const ShortSpan*>(task.activations) + span * task.rows;
    const std::uint8_t* lines = task.tiles + span * span_columns * tile_rows;
    const int quads = steps_in_span(task.steps, span) * step_quads;
    Words weight_pairs[task_tiles];
    for_row_groups<4>(task.rows, [&]<int Rows>(int row) {
      const auto add = row == 0 ? add_short_span<Rows, true> : add_short_span<Rows, false>;
      for (int tile = 0; tile < task.tile_count; ++tile) {
        add(lines + tile * task.tile_stride, quads, x + row, weight_pairs[tile],
            sums_at(task, row, tile));
      }
    });
  }
}

}  // namespace packmul::PACKMUL_ISA
