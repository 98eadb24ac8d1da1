#pragma once

// Arm's `smmla`, for panels: it multiplies eight columns of two rows by those of two outputs, which
// is twice the work of `sdot`. Only functions marked PACKMUL_I8MM may use it, so that one build
// serves processors with and without it.

#include "kernels/interface.hpp"
#include "kernels/simd/line.hpp"

#ifdef __clang__
#define PACKMUL_I8MM [[gnu::noinline, gnu::target("i8mm")]]
#else
#define PACKMUL_I8MM [[gnu::noinline, gnu::target("+i8mm")]]
#endif

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE U32 add_dot_pairs(U32 sums, U32 two_rows, U32 two_outputs) {
  __asm__("smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(two_rows), "w"(two_outputs));
  return sums;
}

/// The first or the last eight bytes of both.
PACKMUL_INLINE U32 join_halves(U32 a, U32 b, bool last) {
  return as<U32>(last ? vzip2q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b))
                      : vzip1q_u64(as<uint64x2_t>(a), as<uint64x2_t>(b)));
}

/// Rearranges two consecutive quads, so that each vector has all eight columns of two outputs.
PACKMUL_INLINE void pair_outputs(Words& first, Words& second) {
  PACKMUL_UNROLL
  for (int i = 0; i < line_parts; ++i) {
    const U32 low = first.part[i];
    const U32 high = second.part[i];
    first.part[i] = vzip1q_u32(low, high);
    second.part[i] = vzip2q_u32(low, high);
  }
}

/// A span of a few rows of bytes, eight columns of two rows in each vector.
template <int Pairs>
class RowPairs {
 public:
  /// A row that is missing repeats the last one.
  PACKMUL_INLINE RowPairs(const void* first_row, std::size_t stride, int rows, int quads) {
    PACKMUL_UNROLL
    for (int pair = 0; pair < Pairs; ++pair) {
      const auto* even = static_cast<const std::uint8_t*>(first_row) + 2 * pair * stride;
      const std::uint8_t* odd = 2 * pair + 1 < rows ? even + stride : even;
      for (int quad = 0; quad < quads; quad += 4) {
        const auto a = read<U32>(even + 4 * quad);
        const auto b = read<U32>(odd + 4 * quad);
        eights_[quad / 2][pair] = join_halves(a, b, false);
        eights_[quad / 2 + 1][pair] = join_halves(a, b, true);
      }
    }
  }

  [[nodiscard]] PACKMUL_INLINE const U32* operator[](std::ptrdiff_t eight) const {
    return eights_[eight];
  }

 private:
  U32 eights_[span_columns / 8][Pairs];
};

/// The dot products of some pairs of rows with one tile.
template <int Pairs>
class PairDots {
 public:
  PACKMUL_INLINE PairDots() {
    PACKMUL_UNROLL
    for (Words& dot : dots_) dot = {};
  }

  /// Takes eight columns: of `RowPairs`, and of weights as `pair_outputs` leaves them.
  PACKMUL_INLINE void add(const U32* rows, const Words& first, const Words& second) {
    PACKMUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words weights = half == 0 ? first : second;
      PACKMUL_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        Words& dot = dots_[2 * pair + half];
        dot = each<add_dot_pairs>(dot, rows[pair], weights);
        pin_line(dot);
      }
    }
  }

  [[nodiscard]] PACKMUL_INLINE Words of_row(int row) const {
    return each<join_halves>(dots_[row / 2 * 2], dots_[row / 2 * 2 + 1], row % 2 == 1);
  }

 private:
  Words dots_[2 * Pairs];
};

}  // namespace packmul::PACKMUL_ISA
