#pragma once

// A low-rank term in int16, which is twice as fast as float32 where there is no bfloat16.
//
// Each span of weights or activations is scaled to a Euclidean norm that fits int16. By Cauchy and
// Schwarz no sum then overflows int32, and rounding costs 0.015% of the norm.

#include "kernels/floats/gemm_dense.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr float short_norm = 32000;

PACKMUL_INLINE F32 add_dot_short_bits(F32 a, F32 b, F32 sums) {
  return as<F32>(add_dot_shorts(as<U32>(sums), as<U32>(a), as<U32>(b)));
}

template <int Columns>
using ShortPanel = FloatPanel<2, add_dot_short_bits, Columns, true>;

/// Where the squares have left float32's range, the largest value bounds the norm. NaN stays.
PACKMUL_INLINE float short_scale(float energy, float amax) {
  const bool out_of_range = energy < 0x1p-100F || energy > 0x1p100F;
  return (out_of_range ? 16 * amax : __builtin_sqrtf(energy)) * (1 / short_norm);
}

PACKMUL_INLINE F32 inverse(F32 scale) { return scale > 0x1p-120F ? 1 / scale : F32{}; }

/// A word holds two columns that are half a step apart, which takes no shuffle.
PACKMUL_INLINE F32 pair_shorts(F32 low, F32 high, F32 factor) {
  return as<F32>((round_to_int(low * factor) & 0xFFFFU) | round_to_int(high * factor) << 16);
}

struct Extent {
  Floats energy{};
  Floats amax{};

  PACKMUL_INLINE void add(const Floats& a, const Floats& b) {
    energy = energy + each<multiply_add>(a, a, b * b);
    amax = each<larger<F32>>(each<larger<F32>>(each<magnitude>(a), each<magnitude>(b)), amax);
  }
};

inline float round_to_shorts(const float* values, int columns, void* to) {
  Extent extent;
  for (int column = 0; column < columns; column += step_columns)
    extent.add(read_line<F32>(values + column), read_line<F32>(values + column + tile_rows));
  const float scale = short_scale(sum_of_lanes(extent.energy), largest_lane(extent.amax));
  const F32 factor = inverse(splat(scale));
  for (int column = 0; column < columns; column += step_columns) {
    write_line(static_cast<float*>(to) + column / 2,
               each<pair_shorts>(read_line<F32>(values + column),
                                 read_line<F32>(values + column + tile_rows), factor));
  }
  return scale;
}

template <int Columns>
void pack_shorts(const DenseTile& values, int tile, void* panels) {
  using Panel = ShortPanel<Columns>;
  FloatPanel<1, multiply_add, Columns> floats;
  pack_dense<decltype(floats)>(values, 0, &floats);
  Extent extent;
  for (int column = 0; column < values.columns; column += 2)
    extent.add(floats.words[column][0], floats.words[column + 1][0]);
  float scales[tile_rows];
  for (int i = 0; i < tile_rows; ++i) {
    scales[i] = short_scale(extent.energy.part[i / lanes][i % lanes],
                            extent.amax.part[i / lanes][i % lanes]);
  }
  auto& words = static_cast<Panel*>(panels)[tile / Panel::tiles].words;
  const int slot = tile % Panel::tiles;
  words[Panel::span_words][slot] = read_line<F32>(scales);
  const Floats factors = each<inverse>(read_line<F32>(scales));
  for (int first = 0; first < values.columns; first += step_columns) {
    for (int i = 0; i < tile_rows; ++i) {
      words[first / 2 + i][slot] = each<pair_shorts>(
          floats.words[first + i][0], floats.words[first + i + tile_rows][0], factors);
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
