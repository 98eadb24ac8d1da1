#pragma once

// What the codes of grouped formats stand for, where that is no integer. Kernels use only the
// constants.

#include "formats/layout.hpp"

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

/// A sign, an exponent and a mantissa, with subnormals.
struct SmallFloat {
  int bits;
  int mantissa_bits;
  int bias;
  int largest_code;  // of the finite magnitudes
};

constexpr SmallFloat small_float_of(const Layout& layout) {
  const int mantissa_bits = layout.element == Element::E4M3 ? 3 : 2;
  const int exponent_bits = layout.code_bits - 1 - mantissa_bits;
  const int largest = layout.code_bits < 8 ? 0x1F : (mantissa_bits == 3 ? 0x7E : 0x7B);
  return {layout.code_bits, mantissa_bits, (1 << (exponent_bits - 1)) - 1, largest};
}

}  // namespace packmul
