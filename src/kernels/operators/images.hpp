#pragma once

// What a convolution needs around its product: changes of layout, patches, and a batch norm.

#include "kernels/convert.hpp"
#include "kernels/operators/rows.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

/// The starts of vectors that cover `size`, which is at least `lanes`. The last two may overlap.
template <class Body>
PACKMUL_INLINE void for_whole_vectors(std::int64_t size, Body body) {
  for (std::int64_t first = 0; first < size; first += lanes) body(smaller(first, size - lanes));
}

template <DType From, DType To>
void copy_matrix_as(const ConstMatrix from, const Matrix to) {
  const auto source = [&](std::int64_t row, std::int64_t column) PACKMUL_INLINE_LAMBDA {
    return static_cast<const std::uint8_t*>(from.data) +
           (row * from.row_stride + column * from.column_stride) * element_bytes<From>;
  };
  const auto target = [&](std::int64_t row, std::int64_t column) PACKMUL_INLINE_LAMBDA {
    return static_cast<std::uint8_t*>(to.data) +
           (row * to.row_stride + column * to.column_stride) * element_bytes<To>;
  };
  const auto transpose = [&](std::int64_t row, std::int64_t column) PACKMUL_INLINE_LAMBDA {
    // Each line is read once: rows a power of two apart would evict each other.
    alignas(vector_bytes) float square[lanes][lanes];
    PACKMUL_UNROLL
    for (int i = 0; i < lanes; ++i) write(square[i], read_elements<From>(source(row + i, column)));
    for (int first = 0; first < lanes; first += 4) {
      F32 columns[4];
      read_four_columns(square[0], lanes, first, columns);
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) write_elements<To>(target(row, column + first + i), columns[i]);
    }
  };
  const bool reads_vectors = from.column_stride == 1 && from.columns >= lanes;
  if (reads_vectors && to.row_stride == 1 && from.rows >= lanes) {
    return for_whole_vectors(from.columns, [&](std::int64_t column) PACKMUL_INLINE_LAMBDA {
      for_whole_vectors(from.rows,
                        [&](std::int64_t row) PACKMUL_INLINE_LAMBDA { transpose(row, column); });
    });
  }
  for (std::int64_t row = 0; row < from.rows; ++row) {
    if (reads_vectors && to.column_stride == 1) {
      for_whole_vectors(from.columns, [&](std::int64_t column) PACKMUL_INLINE_LAMBDA {
        write_elements<To>(target(row, column), read_elements<From>(source(row, column)));
      });
      continue;
    }
    for (std::int64_t column = 0; column < from.columns; column += lanes) {
      const std::int64_t count = smaller<std::int64_t>(lanes, from.columns - column);
      std::uint8_t elements[vector_bytes] = {};
      for (std::int64_t i = 0; i < count; ++i) {
        __builtin_memcpy(elements + i * element_bytes<From>, source(row, column + i),
                         element_bytes<From>);
      }
      if constexpr (From != To) write_elements<To>(elements, read_elements<From>(elements));
      for (std::int64_t i = 0; i < count; ++i)
        __builtin_memcpy(target(row, column + i), elements + i * element_bytes<To>,
                         element_bytes<To>);
    }
  }
}

inline void copy_matrix(const ConstMatrix& from, const Matrix& to) {
  if (from.type == DType::Float32)
    return with_type(to.type, [&]<DType To>() { copy_matrix_as<DType::Float32, To>(from, to); });
  with_type(from.type, [&]<DType From>() { copy_matrix_as<From, DType::Float32>(from, to); });
}

/// Moves each lane to where it lies in its vector, if lanes of three vectors come in turn.
template <int Turn, int... Lane>
PACKMUL_INLINE F32 to_every_third(F32 values, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int third = 11;  // 3 * 11 is 1 in any number of lanes up to 32
  return __builtin_shufflevector(values, values, ((Lane + lanes - Turn) * third % lanes)...);
}

/// A lane of each in turn. Since 3 and `lanes` are coprime, no two lanes of one want the same place.
PACKMUL_INLINE void zip_three(F32 a, F32 b, F32 c, F32 (&zipped)[3]) {
  constexpr auto all = std::make_integer_sequence<int, lanes>{};
  const F32 moved[]{to_every_third<0>(a, all), to_every_third<1>(b, all), to_every_third<2>(c, all)};
  PACKMUL_UNROLL
  for (int i = 0; i < 3; ++i) {
    const U32 turns = (lane_indices() + i * lanes) % 3;
    zipped[i] = turns == 0 ? moved[0] : (turns == 1 ? moved[1] : moved[2]);
  }
}

/// For windows of 3 or 3 x 3.
template <int Count>
void zip_threes(const float* const* given, std::int64_t channels, float* patch) {
  const float* taps[Count];
  PACKMUL_UNROLL
  for (int i = 0; i < Count; ++i) taps[i] = given[i];
  for_whole_vectors(channels, [&](std::int64_t first) PACKMUL_INLINE_LAMBDA {
    const auto at = [&](int tap) PACKMUL_INLINE_LAMBDA { return read<F32>(taps[tap] + first); };
    F32 columns[3][3];
    PACKMUL_UNROLL
    for (int i = 0; i < 3; ++i) {
      if constexpr (Count == 3) columns[i][0] = at(i);
      if constexpr (Count == 9) zip_three(at(i), at(3 + i), at(6 + i), columns[i]);
    }
    PACKMUL_UNROLL
    for (int part = 0; part < Count / 3; ++part) {
      F32 zipped[3];
      zip_three(columns[0][part], columns[1][part], columns[2][part], zipped);
      PACKMUL_UNROLL
      for (int i = 0; i < 3; ++i) write(patch + first * Count + (3 * part + i) * lanes, zipped[i]);
    }
  });
}

/// Four taps of `lanes` channels. Later channels overwrite what a narrower window has too many.
PACKMUL_INLINE void zip_four(const F32 (&taps)[4], std::int64_t count, float* to) {
  const F32 first[]{interleave<1, 0>(taps[0], taps[1]), interleave<1, 0>(taps[2], taps[3])};
  const F32 last[]{interleave<1, 1>(taps[0], taps[1]), interleave<1, 1>(taps[2], taps[3])};
  const F32 zipped[]{interleave<2, 0>(first[0], first[1]), interleave<2, 1>(first[0], first[1]),
                     interleave<2, 0>(last[0], last[1]), interleave<2, 1>(last[0], last[1])};
  PACKMUL_UNROLL
  for (int i = 0; i < lanes; ++i)
    write(to + i * count, read<FourF32>(reinterpret_cast<const FourF32*>(zipped + i % 4) + i / 4));
}

inline void gather_patch(const float* const* taps, std::int64_t count, std::int64_t channels,
                         float* patch) {
  if (channels < lanes) {
    for (std::int64_t tap = 0; tap < count; ++tap) {
      for (std::int64_t i = 0; i < channels; ++i) patch[i * count + tap] = taps[tap][i];
    }
    return;
  }
  if (count == 3) return zip_threes<3>(taps, channels, patch);
  if (count == 9) return zip_threes<9>(taps, channels, patch);
  for_whole_vectors(channels, [&](std::int64_t first) PACKMUL_INLINE_LAMBDA {
    for (std::int64_t next = 0; next < count; next += 4) {
      const std::int64_t tap = larger<std::int64_t>(0, smaller(next, count - 4));
      F32 four[4];
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) four[i] = read<F32>(taps[smaller(tap + i, count - 1)] + first);
      zip_four(four, count, patch + first * count + tap);
    }
  });
}

inline void finish_pixels(const PixelsToFinish& given) {
  const PixelsToFinish task = given;  // stores could otherwise change it
  const F32 lowest = splat(task.rectifies ? 0 : -__builtin_inff());
  for (std::int64_t row = 0; row < task.rows; ++row) {
    const float* const values = task.values + row * task_outputs;
    const float* const residual = task.residual + row * task.residual_stride;
    float* const y = task.y + row * task.y_stride;
    for_vectors(task.channels, [&](auto at) PACKMUL_INLINE_LAMBDA {
      // No hardware foresees a few lines of each row.
      constexpr std::int64_t bytes_ahead = 12 * sizeof(float);
      prefetch<line_bytes>(residual + at.first, task.residual_stride * bytes_ahead);
      prefetch<line_bytes>(y + at.first, task.y_stride * bytes_ahead);
      const F32 sum = multiply_add(at(values), at(task.scales), at(task.shifts)) + at(residual);
      at.store(y, larger(lowest, sum));
    });
  }
}

}  // namespace packmul::PACKMUL_ISA
