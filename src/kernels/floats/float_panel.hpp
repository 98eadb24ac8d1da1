#pragma once

// The micro-kernel for many rows in float32, bfloat16 or int16, which serves every format.

#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

/// A span of a few tiles, decoded once. Each 32-bit word holds `Pack` columns, and `Dot` multiplies
/// such words by a shared one. `Columns` is the room in a span, of weights and of activations. If
/// `Scaled`, sums are int32, a last line holds the scale of each output, and each row has one too.
template <int Pack, auto Dot, int Columns = span_columns, bool Scaled = false>
struct FloatPanel {
  static constexpr int pack = Pack;
  static constexpr int tiles = float_tile.tiles;
  static constexpr int span_words = Columns / Pack;

  Floats words[span_words + (Scaled ? 1 : 0)][tiles];

  /// `decode(tile, slot)` fills `words[...][slot]` from a tile of the task.
  template <class Decode>
  PACKMUL_INLINE void multiply(const Task& task, std::int64_t span, Decode decode) {
    const int depth = steps_in_span(task.steps, span) * step_columns / Pack;
    const float* x = static_cast<const float*>(task.activations) + span * task.rows * span_words;
    for (int first = 0; first < task.tile_count; first += tiles) {
      for (int slot = 0; slot < tiles; ++slot) decode(first + slot, slot);
      add_rows(depth, x, task.rows, sums_at(task, 0, first), task.use_amx);
    }
  }

  [[gnu::noinline]] void add_rows(int depth, const float* x, int rows, float* sums,
                                  [[maybe_unused]] bool use_amx,
                                  const float* row_scales = nullptr) const {
#if PACKMUL_HAS_AMX
    if (Pack == 2 && !Scaled && use_amx) {
      constexpr std::size_t row_bytes = span_words * sizeof(float);
      const auto add = [=](int row, int tile, const Words& dots) PACKMUL_INLINE_LAMBDA {
        prefetch<row_bytes / 2>(x, (row + 64) * row_bytes + tile * row_bytes / 2);
        add_line(sums + row * task_outputs + tile * tile_rows, each<as<F32, U32>>(dots));
      };
      return MatrixUnit().multiply<true>({x, row_bytes}, rows, {words, sizeof words[0]}, tiles,
                                         depth / tile_rows, add);
    }
#endif
    for_row_groups<float_tile.rows>(rows, [&]<int Rows>(int row) {
      add_products<Rows>(depth, x + row * span_words, sums + row * task_outputs,
                         Scaled ? row_scales + row : nullptr);
    });
  }

  template <int Rows>
  [[gnu::noinline]] void add_products(int depth, const float* x, float* sums,
                                      [[maybe_unused]] const float* row_scales) const {
    // Each unrolled copy costs compile time, which only the main products repay.
    constexpr int unroll = Scaled || Columns < span_columns ? 2 : 4;
    constexpr int share = Rows * unroll * 4;
    Floats dots[Rows][tiles];
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i) {
      dots[i / tiles][i % tiles] = {};
      prefetch<line_bytes>(sums + i / tiles * task_outputs + i % tiles * tile_rows, 0);
    }
    for (std::ptrdiff_t first = 0; first < depth; first += unroll) {
      prefetch<share>(x + Rows * span_words, first / unroll * share);
      PACKMUL_UNROLL
      for (int i = 0; i < unroll; ++i) {
        Floats weights[tiles];
        PACKMUL_UNROLL
        for (int tile = 0; tile < tiles; ++tile) weights[tile] = words[first + i][tile];
        PACKMUL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const auto word = shared_word<F32>(x + row * span_words + first + i);
          PACKMUL_UNROLL
          for (int tile = 0; tile < tiles; ++tile) {
            dots[row][tile] = each<Dot>(weights[tile], word, dots[row][tile]);
            pin_line(dots[row][tile]);
          }
        }
      }
    }
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * tiles; ++i) {
      float* line = sums + i / tiles * task_outputs + i % tiles * tile_rows;
      const Floats& dot = dots[i / tiles][i % tiles];
      if constexpr (Scaled) {
        add_product(line, each<to_floats>(each<as<U32, F32>>(dot)) * words[span_words][i % tiles],
                    splat(row_scales[i / tiles]));
      } else {
        add_line(line, dot);
      }
    }
  }
};

}  // namespace packmul::PACKMUL_ISA
