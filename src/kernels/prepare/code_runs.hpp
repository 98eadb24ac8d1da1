#pragma once

// The sums of a span's codes over runs of 16 columns or more.

#include "kernels/loops.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

using FourI32 [[gnu::vector_size(16)]] = std::int32_t;
using FourI16 [[gnu::vector_size(8)]] = std::int16_t;

PACKMUL_INLINE FourI32 sums_of_pairs(FourI32 a, FourI32 b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

PACKMUL_INLINE int sum_of_four(FourI32 values) {
  const FourI32 halves = values + __builtin_shufflevector(values, values, 2, 3, 0, 1);
  return (halves + __builtin_shufflevector(halves, halves, 1, 0, 3, 2))[0];
}

class CodeRuns {
 public:
  PACKMUL_INLINE explicit CodeRuns(const Int8Span& span) {
    PACKMUL_UNROLL
    for (int part = 0; part < line_parts; ++part) {
      U32 quads[4];
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto codes = read<U32>(span.codes + (4 * part + i) * vector_bytes);
        quads[i] = add_dot_bytes(U32{}, splat(0x01010101U), codes);
      }
      const U32 mixed = fold<2>(fold<1>(quads[0], quads[1]), fold<1>(quads[2], quads[3]));
      write(sixteens_ + part * lanes / 4,
            in_order(mixed, std::make_integer_sequence<int, lanes>{}));
    }
  }

  [[nodiscard]] PACKMUL_INLINE int total() const {
    return sum_of_four((sixteens_[0] + sixteens_[1]) + (sixteens_[2] + sixteens_[3]));
  }

  /// Calls `visit(index, sums)` for each four runs, of which the last may be empty. Their length is
  /// a power of two, up to a span.
  template <int Columns = 16, class Visit>
  PACKMUL_INLINE void for_each(int columns, Visit visit) const {
    if constexpr (Columns < span_columns) {
      if (columns > Columns) return for_each<2 * Columns>(columns, visit);
    }
    PACKMUL_UNROLL
    for (int i = 0; 4 * i < span_columns / Columns; ++i) visit(i, four<Columns>(i));
  }

 private:
  template <int Run>
  PACKMUL_INLINE static U32 fold(U32 a, U32 b) {
    return as<U32>(interleave<Run, 0>(as<F32>(a), as<F32>(b))) +
           as<U32>(interleave<Run, 1>(as<F32>(a), as<F32>(b)));
  }

  /// After the folds, each 16 bytes hold a sum from each of four vectors.
  template <int... Lane>
  PACKMUL_INLINE static U32 in_order(U32 mixed, std::integer_sequence<int, Lane...> /*lanes*/) {
    return __builtin_shufflevector(mixed, mixed, (Lane % (lanes / 4) * 4 + Lane / (lanes / 4))...);
  }

  template <int Columns>
  [[nodiscard]] PACKMUL_INLINE FourI32 four(int index) const {
    if constexpr (Columns == 16) {
      return sixteens_[index];
    } else if constexpr (4 * Columns > span_columns) {
      return sums_of_pairs(four<Columns / 2>(0), FourI32{});
    } else {
      return sums_of_pairs(four<Columns / 2>(2 * index), four<Columns / 2>(2 * index + 1));
    }
  }

  FourI32 sixteens_[4];
};

}  // namespace packmul::PACKMUL_ISA
