#pragma once

// Turning rows into lanes. All shuffles stay within 16 bytes, where they are cheapest.

#include <utility>

#include "kernels/simd/line.hpp"

namespace packmul::PACKMUL_ISA {

using FourF32 [[gnu::vector_size(16)]] = float;

/// In each 16 bytes, runs of `Run` lanes from `a` and `b` in turn, out of one half of each.
template <int Run, int Half>
PACKMUL_INLINE F32 interleave(F32 a, F32 b) {
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) PACKMUL_INLINE_LAMBDA {
    return __builtin_shufflevector(
        a, b,
        (Lane / 4 * 4 + Lane / Run % 2 * lanes + 2 * Half + (Run == 1 ? Lane / 2 : Lane) % 2)...);
  }
  (std::make_integer_sequence<int, lanes>{});
}

/// Words `column` to `column + 3` of `lanes` rows, as a vector for each.
PACKMUL_INLINE void read_four_columns(const float* rows, std::int64_t row_stride, int column,
                                      F32 (&columns)[4]) {
  F32 mixed[4];
  PACKMUL_UNROLL
  for (int i = 0; i < 4; ++i) {
    FourU32 fours[lanes / 4];
    PACKMUL_UNROLL
    for (int four = 0; four < lanes / 4; ++four)
      fours[four] = read<FourU32>(rows + (4 * four + i) * row_stride + column);
    mixed[i] = as<F32>(join(fours));
  }
  const F32 first[]{interleave<1, 0>(mixed[0], mixed[1]), interleave<1, 0>(mixed[2], mixed[3])};
  const F32 last[]{interleave<1, 1>(mixed[0], mixed[1]), interleave<1, 1>(mixed[2], mixed[3])};
  columns[0] = interleave<2, 0>(first[0], first[1]);
  columns[1] = interleave<2, 1>(first[0], first[1]);
  columns[2] = interleave<2, 0>(last[0], last[1]);
  columns[3] = interleave<2, 1>(last[0], last[1]);
}

/// The sum of the lanes of each of four vectors.
PACKMUL_INLINE FourF32 sum_each(F32 a, F32 b, F32 c, F32 d) {
  const F32 first = interleave<1, 0>(a, b) + interleave<1, 1>(a, b);
  const F32 last = interleave<1, 0>(c, d) + interleave<1, 1>(c, d);
  const F32 all = interleave<2, 0>(first, last) + interleave<2, 1>(first, last);
  FourF32 sums = __builtin_shufflevector(all, all, 0, 1, 2, 3);
#if PACKMUL_VECTOR_BYTES >= 32
  sums += __builtin_shufflevector(all, all, 4, 5, 6, 7);
#endif
#if PACKMUL_VECTOR_BYTES == 64
  sums += __builtin_shufflevector(all, all, 8, 9, 10, 11) +
          __builtin_shufflevector(all, all, 12, 13, 14, 15);
#endif
  return sums;
}

}  // namespace packmul::PACKMUL_ISA
