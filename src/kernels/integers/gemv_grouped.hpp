#pragma once

// The integer GEMV for grouped formats. Sums go unbroken through a run: the most columns that
// divide both a group and a span.

#include "kernels/integers/gemv_wide.hpp"

namespace packmul::PACKMUL_ISA {

template <Layout L>
requires is_grouped<L>
struct OpenSpan<L> {
  Floats scales[span_steps];
  Words zero_points[span_steps];
  const std::uint8_t* bytes;
  int run_steps;

  PACKMUL_INLINE void open(const GroupedSpan& span, int steps) {
    bytes = span;
    const unsigned both = span.head->group | rounding_for<L>().group;
    const unsigned run = both & -both;
    run_steps = static_cast<int>(run / step_columns);
    GroupReader<L> reader(span, 0);
    for (int i = 0; i * run_steps < steps; ++i, reader.advance(run)) {
      scales[i] = reader.scale();
      zero_points[i] = reader.zero_point(zero_code<L>) - std::uint32_t{code_drop<L>};
    }
  }
};

template <Layout L, int Rows, class Codes>
[[gnu::noinline]] void add_grouped_span(Codes codes, const OpenSpan<L>* spans, int steps,
                                        const Int8Span* x, float* sums) {
  const int run_steps = rounding_for<L>().group == step_columns ? 1 : spans[0].run_steps;
  for (int first = 0, run = 0; first < steps; first += run_steps, ++run) {
    const int end = smaller(steps, first + run_steps);
#pragma GCC unroll 1
    for (int turn = 0; turn < Codes::tiles; ++turn) {
      const int tile = stream_in_turn(turn);
      const auto* x_codes = reinterpret_cast<const std::int8_t*>(x) + first * step_columns;
      WideDots<Rows, has_vnni || rounding_for<L>().limit_pairs> dots;
      int step = first;
      do {
        forget(x_codes);
        const auto lines = codes.begin(spans[tile].bytes, step);
        PACKMUL_UNROLL
        for (int quad = 0; quad < step_quads; ++quad)
          dots.add(lines.quad(quad), x_codes + 4 * quad, quad);
        x_codes += step_columns;
      } while (++step < end);
      const Floats scale = spans[tile].scales[run];
      const Words zero_point = spans[tile].zero_points[run];
      PACKMUL_UNROLL
      for (int row = 0; row < Rows; ++row) {
#if PACKMUL_HAS_NEON
        const Words dot = dots.total(row) + zero_point * broadcast_word(x[row].sums + run);
#else
        // The negated sum of a run's activations fits the low int16 of its word.
        const Words dot =
            each<add_dot_shorts>(dots.total(row), zero_point, broadcast_word(x[row].sums + run));
#endif
        add_product(sums + row * task_outputs + tile * tile_rows, each<to_floats>(dot),
                    scale * x[row].scale);
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
