#pragma once

// What the codes of grouped formats stand for, where that is no integer. Kernels use only the
// constants.

#include "formats/layout.hpp"
#include "formats/small_floats.hpp"

namespace packmul {

struct FloatTable {
  float levels[16];
  /// Times this, the levels come nearest to whole numbers within a signed byte. It is 0 if a
  /// level would be lost.
  int multiplier;
  /// How far those whole numbers are off, relative to Gaussian weights.
  float byte_error = 0;
};

inline constexpr FloatTable nf4_table{
    {-1.0F, -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0.0F,
     0.0795803F, 0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1.0F},
    112,
    0.005F};

inline constexpr FloatTable bnb_fp4_table{
    {0.0F, 0.0625F / 12, 8.0F / 12, 1.0F, 4.0F / 12, 0.5F, 2.0F / 12, 0.25F, 0.0F, -0.0625F / 12,
     -8.0F / 12, -1.0F, -4.0F / 12, -0.5F, -2.0F / 12, -0.25F},
    0};

template <Element Kind>
inline constexpr const FloatTable& float_table = Kind == Element::Nf4 ? nf4_table : bnb_fp4_table;

}  // namespace packmul
