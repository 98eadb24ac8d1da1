#pragma once

// The product with the weight's columns. Its sums run across scales, so it works on decoded values,
// and a format contributes only `decode_step`.

#include "kernels/expand.hpp"
#include "kernels/product_dense.hpp"

namespace packmul::PACKMUL_ISA {

/// So many tiles are decoded at a time, which stay in the first cache.
inline constexpr int slab_tiles = 8;
inline constexpr int slab_rows = slab_tiles * tile_rows;
/// The spare line spreads the columns over the cache's sets.
inline constexpr int slab_stride = slab_rows + tile_rows;

/// Calls `visit(column_in_step, values)` for one step of a span, in any format.
template <Layout L, class Visit>
PACKMUL_INLINE void for_each_step_column(const std::uint8_t* span, int step, Visit visit) {
  if constexpr (holds_floats(L)) {
    for_each_float<L, 0>(step_at<L>(span, step), visit);
  } else if constexpr (L.family == Family::BaseThree) {
    const Affine group = read_affine<expanded<L>>(span, 0);
    const auto quads = [&](int quad) PACKMUL_INLINE_LAMBDA {
      return base_three_quad(span, step * step_quads + quad);
    };
    for_each_value<expanded<L>>(quads, &group, visit);
  } else if constexpr (L.family == Family::Codebook) {
    CodebookStep<L> open;
    Words subs[step_groups<L>];
    open.open(span, step, subs);
    Affine groups[step_groups<L>];
    PACKMUL_UNROLL
    for (int i = 0; i < step_groups<L>; ++i) {
      groups[i].scale = read_scale<L>(span, 0) * each<to_floats>(subs[i] + subs[i] + 1U);
      groups[i].offset = groups[i].scale * float{-zero_code<L>};
    }
    typename CodebookStep<L>::Reader reader(open);
    for_each_value<expanded<L>>([&](int quad) PACKMUL_INLINE_LAMBDA { return reader.quad(quad); },
                                groups, visit);
  } else {
    Affine groups[step_groups<L>];
    PACKMUL_UNROLL
    for (int i = 0; i < step_groups<L>; ++i)
      groups[i] = read_affine<L>(span, step * step_groups<L> + i);
    const std::uint8_t* lines = step_at<L>(span, step);
    for_each_value<L>([&](int quad) PACKMUL_INLINE_LAMBDA { return read_codes<L>(lines, quad); },
                      groups, visit);
  }
}

template <Layout L>
void decode_step(const std::uint8_t* tiles, std::size_t tile_stride, int count, std::int64_t step,
                 float* values) {
  const std::uint8_t* span = tiles + step / span_steps * span_bytes<L>;
  const auto in_span = static_cast<int>(step & (span_steps - 1));
  constexpr int share = span_bytes<L> / span_steps;
#pragma GCC unroll 1
  for (int tile = 0; tile < count; ++tile, span += tile_stride, values += tile_rows) {
    // No hardware foresees the jump to the next slab.
    prefetch<share>(span, slab_tiles * tile_stride + in_span * share);
    for_each_step_column<L>(span, in_span,
                            [&](int column, const Floats& weights) PACKMUL_INLINE_LAMBDA {
                              write_line(values + column * slab_stride, weights);
                            });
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
                (rows + tile_rows - 1) / tile_rows, task.first_step + step, values_);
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
