#pragma once

// The product of two operands in float32 or bfloat16, on the micro-kernel of all formats.

#include "kernels/floats/float_panel.hpp"
#include "kernels/operands/words.hpp"

namespace packmul::PACKMUL_ISA {

template <class Kind>
void prepare_part(const SidePart& part, void* spans) {
  fill_rows<Kind>(part, static_cast<float*>(spans), span_columns / Kind::pack);
}

template <class Kind, auto Dot>
void multiply_part(const SidePart& part, const void* spans, int rows, float* sums, bool use_amx) {
  using Panel = FloatPanel<Kind::pack, Dot>;
  constexpr int width = Panel::tiles * tile_rows;
  Panel panels[task_outputs / width];
  fill_lanes<Kind>(part, panels);
  const int lines = (part.depth + Kind::pack * tile_rows - 1) / (Kind::pack * tile_rows);
  for (int first = 0; first < part.outputs; first += width) {
    panels[first / width].add_rows(lines * tile_rows, static_cast<const float*>(spans), rows,
                                   sums + first, use_amx);
  }
}

template <class Kind, auto Dot>
inline constexpr OperandArithmetic float_arithmetic{span_columns * 4 / Kind::pack,
                                                    prepare_part<Kind>, multiply_part<Kind, Dot>};

inline void add_scaled(float* sums, int rows, const float* row_scales, const float* column_scales,
                       float* totals) {
  for (int row = 0; row < rows; ++row, sums += task_outputs, totals += task_outputs) {
    PACKMUL_UNROLL
    for (int i = 0; i < task_outputs; i += tile_rows) {
      add_product(totals + i, read_line<F32>(sums + i) * read_line<F32>(column_scales + i),
                  splat(row_scales[row]));
      write_line(sums + i, Floats{});
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
