#pragma once

// GEMMs with weights that lie in rows of float32: the factors of a low-rank term, and the
// decoded columns of a transposed product.

#include "kernels/floats/float_panel.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

/// For few rows, summing across lanes costs less than transposing the weights.
[[gnu::noinline]] inline void add_dots(const DenseTile& tile, const float* x, int row_stride,
                                       int rows, float* sums) {
  constexpr int at_once = 8;
  const std::int64_t stride = tile.row_stride;
  const int columns = tile.columns;
  for (int first = 0; first < tile_rows; first += at_once) {
    const float* weights = tile.values + first * stride;
    for (int row = 0; row < rows; ++row) {
      F32 dots[at_once];
      PACKMUL_UNROLL
      for (F32& dot : dots) dot = F32{};
      for (std::ptrdiff_t column = 0; column < columns; column += lanes) {
        const auto values = read<F32>(x + row * row_stride + column);
        PACKMUL_UNROLL
        for (int i = 0; i < at_once; ++i)
          dots[i] = multiply_add(read<F32>(weights + i * stride + column), values, dots[i]);
      }
      PACKMUL_UNROLL
      for (int i = 0; i < at_once; i += 4) {
        float* four = sums + row * task_outputs + first + i;
        write(four, read<FourF32>(four) + sum_each(dots[i], dots[i + 1], dots[i + 2], dots[i + 3]));
      }
    }
  }
}

/// Makes a line of each word of the tile's rows. The lines are `float_tile.tiles` apart.
template <int Pack>
[[gnu::noinline]] void transpose_tile(const DenseTile& tile, Floats* lines) {
  const std::int64_t stride = tile.row_stride;
  const int words = tile.columns / Pack;
  if constexpr (Pack == 1) {
    for (int part = 0; part < line_parts; ++part) {
      const float* rows = tile.values + part * lanes * stride;
      for (int word = 0; word < words; word += 4) {
        F32 columns[4];
        read_four_columns(rows, stride, word, columns);
        PACKMUL_UNROLL
        for (int i = 0; i < 4; ++i) lines[(word + i) * float_tile.tiles].part[part] = columns[i];
      }
    }
  } else {
#if PACKMUL_HAS_BF16
    alignas(line_bytes) float pairs[tile_rows][span_columns / 2];
    for (int row = 0; row < tile_rows; ++row) {
      const float* values = tile.values + row * stride;
      for (int word = 0; word < words; word += lanes, values += 2 * lanes)
        write(pairs[row] + word, narrow_to_bfloats(read<F32>(values), read<F32>(values + lanes)));
    }
    transpose_tile<1>({pairs[0], span_columns / 2, words}, lines);
#endif
  }
}

/// Puts a tile among consecutive panels, from `column` on.
template <class Panel>
PACKMUL_INLINE void fill_panels(Panel* panels, int tile, int column, const DenseTile& values) {
  auto* lines = reinterpret_cast<Floats*>(panels[tile / Panel::tiles].words);
  transpose_tile<Panel::pack>(values,
                              lines + column / Panel::pack * Panel::tiles + tile % Panel::tiles);
}

template <class Panel>
void pack_dense(const DenseTile& values, int tile, void* panels) {
  // The transposition's short loads would wait for one line after another.
  for (int row = 0; Panel::pack == 1 && row < tile_rows; ++row) {
    for (int column = 0; column < values.columns; column += tile_rows)
      prefetch<line_bytes>(values.values + row * values.row_stride + column, 0);
  }
  fill_panels(static_cast<Panel*>(panels), tile, 0, values);
}

template <class Panel>
void multiply_dense(const DenseTask& task) {
  const auto* panel = static_cast<const Panel*>(task.panels);
  for (int tile = 0; tile < task.tile_count; tile += Panel::tiles, ++panel) {
    panel->add_rows(task.columns / Panel::pack, static_cast<const float*>(task.activations),
                    task.rows, task.sums + tile * tile_rows, task.use_amx, task.row_scales);
  }
}

}  // namespace packmul::PACKMUL_ISA
