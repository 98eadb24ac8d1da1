#pragma once

// The GEMM with the weight's columns. Its sums run across scales, so it works on decoded values,
// and a format contributes only `decode_step`.

#include "kernels/decode/expand.hpp"
#include "kernels/floats/gemm_dense.hpp"
#include "tiles/int8_geometry.hpp"

namespace packmul::PACKMUL_ISA {

/// So many tiles are decoded at a time, which stay in the first cache.
inline constexpr int slab_tiles = 8;
inline constexpr int slab_rows = slab_tiles * tile_rows;
/// The spare line spreads the columns over the cache's sets.
inline constexpr int slab_stride = slab_rows + tile_rows;

struct IntoSlab {
  float* values;

  PACKMUL_INLINE void operator()(int column, const Floats& weights) const {
    write_line(values + column * slab_stride, weights);
  }
};

/// One step of one tile, in any format of codes. Formats share the way from here to values, which
/// would otherwise be most of their code.
struct PlainStep {
  static constexpr Layout layout{.group = step_columns / 2};

  Words quads[step_quads];
  Affine halves[2];

  template <Layout L>
  PACKMUL_INLINE void read(Span<L> span, int step) {
    if constexpr (L.family == Family::BaseThree) {
      halves[0] = read_affine<expanded<L>>(span, 0);
      for (int i = 0; i < step_quads; ++i) quads[i] = base_three_quad(span, step * step_quads + i);
    } else if constexpr (L.family == Family::Codebook) {
      CodebookStep<L> open;
      Words subs[step_groups<L>];
      open.open(span, step, subs);
      for (int i = 0; i < step_groups<L>; ++i) {
        halves[i].scale = read_scale<L>(span, 0) * each<to_floats>(subs[i] + subs[i] + 1U);
        halves[i].offset = halves[i].scale * float{-zero_code<L>};
      }
      constexpr int at_once = 2 * CodebookStep<L>::entry_quads;
#pragma GCC unroll 1
      for (unsigned first = 0; first < step_quads; first += at_once) {
        const Found<2> found = open.template entries_from<2>(first);
        PACKMUL_UNROLL
        for (int i = 0; i < at_once; ++i)
          quads[first + i] = open.codes(found.entries[2 * i / at_once], first + i);
      }
    } else {
      for (int i = 0; i < step_groups<L>; ++i)
        halves[i] = read_affine<L>(span, step * step_groups<L> + i);
      PACKMUL_UNROLL
      for (int i = 0; i < step_quads; ++i) quads[i] = read_codes<L>(step_at<L>(span, step), i);
    }
    if constexpr (step_groups<L> == 1) halves[1] = halves[0];
  }

  PACKMUL_INLINE void scale_rows(const std::uint8_t* scales) {
    const Floats factors = read_line<F32>(scales);
    for (Affine& half : halves) half = {half.scale * factors, half.offset * factors};
  }

  [[gnu::noinline]] void write_values(float* __restrict values) const {
    for_each_value<layout>([&](int quad) PACKMUL_INLINE_LAMBDA { return quads[quad]; }, halves,
                           IntoSlab{values});
  }
};

template <Layout L>
void decode_step(const std::uint8_t* tiles, std::size_t tile_stride, int count,
                 const GroupedHead& head, std::int64_t step, float* values) {
  const auto in_span = static_cast<int>(step & (span_steps - 1));
  constexpr int share = span_bytes<L> / span_steps;
#pragma GCC unroll 1
  for (int tile = 0; tile < count; ++tile, tiles += tile_stride, values += tile_rows) {
    const Span<L> span = span_from<L>(tiles, head, 0, step / span_steps);
    // No hardware foresees the jump to the next slab.
    prefetch<share>(span, slab_tiles * tile_stride + in_span * share);
    if constexpr (holds_floats(L)) {
      for_each_float<L, 0>(step_at<L>(span, in_span), IntoSlab{values});
    } else if constexpr (L.element != Element::Integers) {
      const Affine halves[]{read_affine<L>(span, 2 * in_span),
                            read_affine<L>(span, 2 * in_span + 1)};
      for_each_coded<L>(step_at<L>(span, in_span), halves, IntoSlab{values});
    } else {
      PlainStep plain;
      plain.read<L>(span, in_span);
      if constexpr (L.scale == Scale::Row) plain.scale_rows(tiles - sizeof(TileHead));
      plain.write_values(values);
    }
  }
}

PACKMUL_INLINE int whole_steps(std::int64_t count) {
  return static_cast<int>((count + step_columns - 1) / step_columns * step_columns);
}

/// One step of up to `slab_rows` rows of the weight, a column after a column.
class Slab {
 public:
  /// Rows beside the view become zeros, since zero activations would not cancel a NaN.
  void decode(const TransposedTask& task, std::int64_t first_row, int step) {
    const auto rows = static_cast<int>(smaller<std::int64_t>(slab_rows, task.end_row - first_row));
    rows_ = whole_steps(rows);
    task.decode(task.tiles + first_row / tile_rows * task.tile_stride, task.tile_stride,
                (rows + tile_rows - 1) / tile_rows, task.head, task.first_step + step, values_);
    if (first_row == 0) clear(0, task.first_row);
    clear(rows, rows_);
  }

  /// The first or the last 16 columns.
  [[nodiscard]] DenseTile half(int index) const {
    return {values_ + index * tile_rows * slab_stride, slab_stride, rows_};
  }

 private:
  void clear(int begin, int end) {
    for (int row = begin; row < end; ++row) {
      for (int column = 0; column < step_columns; ++column) values_[column * slab_stride + row] = 0;
    }
  }

  alignas(line_bytes) float values_[step_columns * slab_stride];
  int rows_;
};

PACKMUL_INLINE float* step_sums(const TransposedTask& task, int step) {
  return task.sums + step / task_steps * task.rows * task_outputs +
         step % task_steps * step_columns;
}

inline void multiply_few_transposed(const TransposedTask& task) {
  Slab slab;
  for (std::int64_t first = 0; first < task.end_row; first += slab_rows) {
    const float* x = static_cast<const float*>(task.activations) +
                     first / span_columns * task.rows * span_columns + first % span_columns;
    for (int step = 0; step < task.steps; ++step) {
      slab.decode(task, first, step);
      for (int half = 0; half < 2; ++half) {
        add_dots(slab.half(half), x, span_columns, task.rows,
                 step_sums(task, step) + half * tile_rows);
      }
    }
  }
}

template <class Panel>
void multiply_transposed(const TransposedTask& task) {
  Slab slab;
  Panel panels[2 / Panel::tiles];
  for (std::int64_t first = 0; first < task.end_row; first += span_columns) {
    const int rows = whole_steps(smaller<std::int64_t>(span_columns, task.end_row - first));
    const float* x = static_cast<const float*>(task.activations) + first / Panel::pack * task.rows;
    for (int step = 0; step < task.steps; ++step) {
      for (int row = 0; row < rows; row += slab_rows) {
        slab.decode(task, first + row, step);
        for (int half = 0; half < 2; ++half) fill_panels(panels, half, row, slab.half(half));
      }
      multiply_dense<Panel>({panels, 2, rows, x, task.rows, step_sums(task, step), task.use_amx});
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
