#pragma once

// What a convolution needs around its product: changes of layout, patches, and a batch norm.

#include "kernels/convert.hpp"
#include "kernels/operators/interface.hpp"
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
      const auto count = smaller<std::int64_t>(lanes, from.columns - column);
      std::uint8_t elements[vector_bytes] = {};
      for (std::int64_t i = 0; i < count; ++i) {
        __builtin_memcpy(elements + i * element_bytes<From>, source(row, column + i),
                         element_bytes<From>);
      }
      if constexpr (From != To) write_elements<To>(elements, read_elements<From>(elements));
      for (std::int64_t i = 0; i < count; ++i) {
        __builtin_memcpy(target(row, column + i), elements + i * element_bytes<To>,
                         element_bytes<To>);
      }
    }
  }
}

inline void copy_matrix(const ConstMatrix& from, const Matrix& to) {
  if (from.type == DType::Float32)
    return with_type(to.type, [&]<DType To>() { copy_matrix_as<DType::Float32, To>(from, to); });
  with_type(from.type, [&]<DType From>() { copy_matrix_as<From, DType::Float32>(from, to); });
}

template <DType Type>
PACKMUL_INLINE F32 read_from(const void* elements, std::int64_t first) {
  return read_elements<Type>(static_cast<const std::uint8_t*>(elements) +
                             first * element_bytes<Type>);
}

/// Moves each lane to where it lies in its vector, if lanes of three vectors come in turn.
template <int Turn, int... Lane>
PACKMUL_INLINE F32 to_every_third(F32 values, std::integer_sequence<int, Lane...> /*lanes*/) {
  constexpr int third = 11;  // 3 * 11 is 1 in any number of lanes up to 32
  return __builtin_shufflevector(values, values, ((Lane + lanes - Turn) * third % lanes)...);
}

/// A lane of each in turn. Since 3 and `lanes` are coprime, no two lanes of one want the same
/// place.
PACKMUL_INLINE void zip_three(F32 a, F32 b, F32 c, F32 (&zipped)[3]) {
  constexpr auto all = std::make_integer_sequence<int, lanes>{};
  const F32 moved[]{to_every_third<0>(a, all), to_every_third<1>(b, all),
                    to_every_third<2>(c, all)};
  PACKMUL_UNROLL
  for (int i = 0; i < 3; ++i) {
    const U32 turns = (lane_indices() + i * lanes) % 3;
    zipped[i] = turns == 0 ? moved[0] : (turns == 1 ? moved[1] : moved[2]);
  }
}

/// For windows of 3 or 3 x 3.
template <DType Type, int Count>
void zip_threes(const void* const* given, std::int64_t channels, float* patch) {
  const void* taps[Count];
  PACKMUL_UNROLL
  for (int i = 0; i < Count; ++i) taps[i] = given[i];
  for_whole_vectors(channels, [&](std::int64_t first) PACKMUL_INLINE_LAMBDA {
    const auto at = [&](int tap)
                        PACKMUL_INLINE_LAMBDA { return read_from<Type>(taps[tap], first); };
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

template <DType Type>
void gather_patch_as(const void* const* taps, std::int64_t count, std::int64_t channels,
                     float* patch) {
  if (channels < lanes) {
    for (std::int64_t tap = 0; tap < count; ++tap) {
      float values[lanes];
      widen({taps[tap], channels, Type}, values);
      for (std::int64_t i = 0; i < channels; ++i) patch[i * count + tap] = values[i];
    }
    return;
  }
  if (count == 3) return zip_threes<Type, 3>(taps, channels, patch);
  if (count == 9) return zip_threes<Type, 9>(taps, channels, patch);
  for_whole_vectors(channels, [&](std::int64_t first) PACKMUL_INLINE_LAMBDA {
    for (std::int64_t next = 0; next < count; next += 4) {
      const auto tap = larger<std::int64_t>(0, smaller(next, count - 4));
      F32 four[4];
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i)
        four[i] = read_from<Type>(taps[smaller(tap + i, count - 1)], first);
      zip_four(four, count, patch + first * count + tap);
    }
  });
}

inline void gather_patch(const void* const* taps, DType type, std::int64_t count,
                         std::int64_t channels, float* patch) {
  with_type(type, [&]<DType Type>() { gather_patch_as<Type>(taps, count, channels, patch); });
}

template <DType Type>
void finish_pixels_as(const PixelsToFinish task) {
  constexpr int size = element_bytes<Type>;
  // No hardware foresees a few lines of each row.
  constexpr int ahead = 12;
  const F32 lowest = splat(task.rectifies ? 0 : -__builtin_inff());
  const std::int64_t residual_bytes = task.residual_stride * size;
  const std::int64_t y_bytes = task.y_stride * size;
  for (std::int64_t row = 0; row < task.rows; ++row) {
    const float* const values = task.values + row * task_outputs;
    const auto* const residual =
        static_cast<const std::uint8_t*>(task.residual) + row * residual_bytes;
    auto* const y = static_cast<std::uint8_t*>(task.y) + row * y_bytes;
    prefetch<task_outputs * size>(residual, ahead * residual_bytes);
    prefetch<task_outputs * size>(y, ahead * y_bytes);
    for (std::int64_t i = 0; i < task.channels; i += lanes) {
      const F32 normed = multiply_add(read<F32>(values + i), read<F32>(task.scales + i),
                                      read<F32>(task.shifts + i));
      write_elements<Type>(y + i * size, larger(lowest, normed + read_from<Type>(residual, i)));
    }
  }
}

inline void finish_pixels(const PixelsToFinish& task) {
  with_type(task.type, [&]<DType Type>() { finish_pixels_as<Type>(task); });
}

}  // namespace packmul::PACKMUL_ISA
