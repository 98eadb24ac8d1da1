#pragma once

// The sparse product for one row and whole quads. A chunk of the row, in bytes, fits 16 registers,
// so a few permutations fetch the activations of 16 quads.

#include "kernels/int8/strips.hpp"
#include "kernels/simd/avx512_lookups.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

/// In each 16 bytes, the sum of the words there of each of four vectors.
PACKMUL_INLINE U32 sum_in_fours(const U32* four) {
  const auto fold = []<int Run>(U32 a, U32 b) PACKMUL_INLINE_LAMBDA {
    return as<U32>(interleave<Run, 0>(as<F32>(a), as<F32>(b))) +
           as<U32>(interleave<Run, 1>(as<F32>(a), as<F32>(b)));
  };
  return fold.operator()<2>(fold.operator()<1>(four[0], four[1]),
                            fold.operator()<1>(four[2], four[3]));
}

/// A lane for the sum of each vector.
PACKMUL_INLINE U32 sum_sixteen(const U32 (&vectors)[tile_rows]) {
  const auto fold = [](U32 a, U32 b) PACKMUL_INLINE_LAMBDA {
    constexpr U32 even{0, 1, 2, 3, 8, 9, 10, 11, 16, 17, 18, 19, 24, 25, 26, 27};
    return pick_words(a, b, even) + pick_words(a, b, even + 4);
  };
  return fold(fold(sum_in_fours(vectors), sum_in_fours(vectors + 4)),
              fold(sum_in_fours(vectors + 8), sum_in_fours(vectors + 12)));
}

/// One loop runs through all strips, four batches at a time, and notes its sums as it goes. A
/// strip's sum is the difference between those at its ends.
[[gnu::noinline]] inline void add_looked_up_record(const SparseRecord& record,
                                                   const std::uint8_t* codes, float step,
                                                   float* sums) {
  constexpr StripShape shape = strip_shapes[0];
  static_assert(shape.whole_quads && shape.height == 1 && shape.batch_bytes == 20);
  constexpr U32 lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  U32 table[chunk_quads / lanes];
  PACKMUL_UNROLL
  for (int i = 0; i < chunk_quads / lanes; ++i) {
    table[i] = read<U32>(codes + i * vector_bytes);
    pin(table[i]);
  }
  int count = 0;
  for (const int batches : record.batches) count += batches;

  U32 so_far[tile_rows * chunk_quads / lanes + 2];
  U32* next = so_far;
  U32 sum = *next++ = U32{};
  // Of four batches' 20 words, one vector has the first 16, and another the last 16.
  const auto indices_in = [&](U32 first) PACKMUL_INLINE_LAMBDA {
    return pick_words(first, first, lane / 4 * 5) >> (lane % 4 * 8);
  };
  const auto add_four = [&](U32 activations, U32 first, U32 last) PACKMUL_INLINE_LAMBDA {
    constexpr U32 of_weights{1, 2, 3, 4, 6, 7, 8, 9, 11, 12, 13, 14, 28, 29, 30, 31};
    *next++ = sum = add_dot_bytes(sum, activations, pick_words(first, last, of_weights));
  };
  constexpr int stride = 4 * shape.batch_bytes;
  const std::uint8_t* batch = first_strip(record);
  const U32 rest = read_words(batch + count / 4 * stride, count % 4 * 5);
  const auto ahead = [&](int distance, int left) PACKMUL_INLINE_LAMBDA {
    return indices_in(distance < left ? read<U32>(batch + distance * stride) : rest);
  };
  // The chain from a load to its product is too long to overlap, so its links are staggered.
  U32 activations = look_up_words(table, ahead(0, count / 4));
  U32 indices = ahead(1, count / 4);
  for (int left = count / 4; left > 0; --left, batch += stride) {
    prefetch<2 * line_bytes, Cache::Second>(batch, 4096);
    const U32 later = ahead(2, left);
    const U32 upcoming = look_up_words(table, indices);
    add_four(activations, read<U32>(batch), read<U32>(batch + 16));
    activations = upcoming;
    indices = later;
  }
  add_four(activations, rest, U32{});

  U32 strips[tile_rows];
  U32 before{};
  unsigned end = 0;
  PACKMUL_UNROLL
  for (int strip = 0; strip < tile_rows; ++strip) {
    end += record.batches[strip];
    const U32 after = lane / 4 < end % 4 ? so_far[end / 4 + 1] : so_far[end / 4];
    strips[strip] = after - before;
    before = after;
  }
  const F32 dots = to_floats(sum_sixteen(strips) + read<U32>(record.offsets));
  write(sums, multiply_add(dots, splat(step), read<F32>(sums)));
}

}  // namespace packmul::PACKMUL_ISA
