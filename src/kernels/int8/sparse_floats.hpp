#pragma once

// The sparse product in float32, a few rows at a time. Fetching each quad's activations takes as
// long as all the arithmetic, so integers would gain nothing for so few.

#include "kernels/int8/strips.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

/// So many words of codes make a vector of floats.
inline constexpr int vector_words = lanes / 4;

/// The vectors of sums that a strip has for each row of activations.
template <StripShape Shape>
inline constexpr int strip_vectors = larger(1, Shape.height / vector_words);

template <StripShape Shape>
PACKMUL_INLINE FourU32 quad_values(const std::uint8_t* batch, int quad, const float* x) {
  const auto at = [=](int place)
                      PACKMUL_INLINE_LAMBDA { return x + 4 * std::size_t{batch[place]}; };
  if constexpr (Shape.whole_quads) {
    return read<FourU32>(at(quad));
  } else {
    const auto first = __builtin_shufflevector(read<FourF32>(at(4 * quad)),
                                               read<FourF32>(at(4 * quad + 1)), 0, 5, 2, 3);
    const auto last = __builtin_shufflevector(read<FourF32>(at(4 * quad + 2)),
                                              read<FourF32>(at(4 * quad + 3)), 0, 1, 2, 7);
    return as<FourU32>(__builtin_shufflevector(first, last, 0, 1, 6, 7));
  }
}

/// Leaves four partial sums for each row of the strip.
template <StripShape Shape, int Rows>
PACKMUL_INLINE void dot_strip(const std::uint8_t* batch, const std::uint8_t* end, const float* x,
                              std::int64_t row_stride, FourF32 (*partial)[tile_rows], int lane) {
  constexpr int batch_vectors = Shape.quads * Shape.height / vector_words;
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int count = smaller(batch_vectors, larger(strip_vectors<Shape>, Rows == 1 ? 4 : 2));
  F32 dots[Rows][count];
  PACKMUL_UNROLL
  for (int i = 0; i < Rows * count; ++i) dots[i / count][i % count] = F32{};
  for (; batch != end; batch += Shape.batch_bytes) {
    prefetch_batch<Shape>(batch);
    PACKMUL_UNROLL
    for (int vector = 0; vector < batch_vectors; ++vector) {
      const F32 weights = to_floats(read_signed_bytes(batch + Shape.index_bytes + vector * lanes));
      PACKMUL_UNROLL
      for (int row = 0; row < Rows; ++row) {
        FourU32 fours[vector_words];
        PACKMUL_UNROLL
        for (int i = 0; i < vector_words; ++i) {
          const int quad = (vector * vector_words + i) / Shape.height;
          fours[i] = quad_values<Shape>(batch, quad, x + row * row_stride);
        }
        F32& dot = dots[row][vector % count];
        dot = multiply_add(weights, as<F32>(join(fours)), dot);
      }
    }
  }
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    PACKMUL_UNROLL
    for (int i = count - 1; i >= strip_vectors<Shape>; --i)
      dots[row][i - strip_vectors<Shape>] += dots[row][i];
    FourF32 words[strip_vectors<Shape> * vector_words];
    __builtin_memcpy(words, dots[row], sizeof words);
    PACKMUL_UNROLL
    for (int i = vector_words - 1; i >= Shape.height; --i) words[i - Shape.height] += words[i];
    PACKMUL_UNROLL
    for (int i = 0; i < Shape.height; ++i) partial[row][lane + i] = words[i];
  }
}

template <StripShape Shape, int Rows>
[[gnu::noinline]] void add_float_record(const SparseRecord& record, const float* x,
                                        std::int64_t row_stride, float* sums) {
  FourF32 partial[Rows][tile_rows];
  const std::uint8_t* batch = first_strip(record);
#pragma GCC unroll 1
  for (int strip = 0; strip < tile_rows / Shape.height; ++strip) {
    const std::uint8_t* end = batch + record.batches[strip] * Shape.batch_bytes;
    dot_strip<Shape, Rows>(batch, end, x, row_stride, partial, strip * Shape.height);
    batch = end;
  }
  for (int row = 0; row < Rows; ++row) {
    for (int lane = 0; lane < tile_rows; lane += lanes) {
      F32 columns[4];
      read_four_columns(reinterpret_cast<const float*>(partial[row] + lane), 4, 0, columns);
      float* line = sums + row * task_outputs + lane;
      write(line, read<F32>(line) + ((columns[0] + columns[1]) + (columns[2] + columns[3])));
    }
  }
}

inline void multiply_sparse_floats(const Task& task, std::int64_t row_stride) {
  for (int first = 0; first < task.rows; first += direct_float_rows) {
    const int rows = smaller(direct_float_rows, task.rows - first);
    for (std::int64_t chunk = 0; chunk < chunk_count(task.steps); ++chunk) {
      const float* x =
          static_cast<const float*>(task.activations) + first * row_stride + chunk * chunk_columns;
      for (int tile = 0; tile < task.tile_count; ++tile) {
        const SparseRecord& record = sparse_record(task, tile, chunk);
        with_shape(record, [&]<StripShape Shape>() {
          constexpr int most = larger(1, smaller(direct_float_rows, 8 / strip_vectors<Shape>));
          for_row_groups<most>(rows, [&]<int Rows>(int row) {
            add_float_record<Shape, Rows>(record, x + row * row_stride, row_stride,
                                          sums_at(task, first + row, tile));
          });
        });
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
