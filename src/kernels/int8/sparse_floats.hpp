#pragma once

// The sparse product in float32, a few rows at a time. Loading each quad's activations takes as
// long as all the arithmetic, so integers gain only where lookups replace the loads.

#include "kernels/int8/strips.hpp"
#include "kernels/simd/transpose.hpp"
#if PACKMUL_VECTOR_BYTES == 64
#include "kernels/int8/sparse_lookups.hpp"
#endif

namespace packmul::PACKMUL_ISA {

/// So many words of codes make a vector of floats.
inline constexpr int vector_words = lanes / 4;

/// The vectors of sums that a strip has for each row of activations.
template <StripShape Shape>
inline constexpr int strip_vectors = larger(1, Shape.height / vector_words);

template <StripShape Shape>
inline constexpr int batch_vectors = (Shape.quads * Shape.height) / vector_words;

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

/// The activations that one vector of a batch's weights meets.
template <StripShape Shape>
PACKMUL_INLINE F32 vector_values(const std::uint8_t* batch, int vector, const float* x) {
  FourU32 fours[vector_words];
  PACKMUL_UNROLL
  for (int i = 0; i < vector_words; ++i)
    fours[i] = quad_values<Shape>(batch, (vector * vector_words + i) / Shape.height, x);
  return as<F32>(join(fours));
}

template <StripShape Shape>
PACKMUL_INLINE F32 vector_weights(const std::uint8_t* batch, int vector) {
  return to_floats(read_signed_bytes(batch + Shape.index_bytes + vector * lanes));
}

/// Leaves four partial sums for each row of a strip.
template <StripShape Shape>
PACKMUL_INLINE void fold_strip(const F32* dots, FourF32* partial) {
  FourF32 words[strip_vectors<Shape> * vector_words];
#if PACKMUL_HAS_NEON
  // One copy of all would keep the sums in memory.
  PACKMUL_UNROLL
  for (int i = 0; i < strip_vectors<Shape>; ++i) words[i] = dots[i];
#else
  __builtin_memcpy(words, dots, sizeof words);
#endif
  PACKMUL_UNROLL
  for (int i = vector_words - 1; i >= Shape.height; --i) words[i - Shape.height] += words[i];
  PACKMUL_UNROLL
  for (int i = 0; i < Shape.height; ++i) partial[i] = words[i];
}

PACKMUL_INLINE void add_partial(const FourF32* partial, float* sums) {
  for (int lane = 0; lane < tile_rows; lane += lanes) {
    F32 columns[4];
    read_four_columns(reinterpret_cast<const float*>(partial + lane), 4, 0, columns);
    write(sums + lane,
          read<F32>(sums + lane) + ((columns[0] + columns[1]) + (columns[2] + columns[3])));
  }
}

template <StripShape Shape, int Rows>
[[gnu::noinline]] void add_float_record(const SparseRecord& record, const float* x,
                                        std::int64_t row_stride, float* sums) {
  // Enough independent sums to hide the latency of a multiply-add.
  constexpr int count =
      smaller(batch_vectors<Shape>, larger(strip_vectors<Shape>, Rows == 1 ? 4 : 2));
  FourF32 partial[Rows][tile_rows];
  const std::uint8_t* batch = first_strip(record);
#pragma GCC unroll 1
  for (int strip = 0; strip < tile_rows / Shape.height; ++strip) {
    F32 dots[Rows][count];
    PACKMUL_UNROLL
    for (int i = 0; i < Rows * count; ++i) dots[i / count][i % count] = F32{};
    const std::uint8_t* end = batch + record.batches[strip] * Shape.batch_bytes;
    for (; batch != end; batch += Shape.batch_bytes) {
      prefetch_batch<Shape>(batch);
      PACKMUL_UNROLL
      for (int vector = 0; vector < batch_vectors<Shape>; ++vector) {
        const F32 weights = vector_weights<Shape>(batch, vector);
        PACKMUL_UNROLL
        for (int row = 0; row < Rows; ++row) {
          F32& dot = dots[row][vector % count];
          dot =
              multiply_add(weights, vector_values<Shape>(batch, vector, x + row * row_stride), dot);
        }
      }
    }
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      PACKMUL_UNROLL
      for (int i = count - 1; i >= strip_vectors<Shape>; --i)
        dots[row][i - strip_vectors<Shape>] += dots[row][i];
      fold_strip<Shape>(dots[row], partial[row] + strip * Shape.height);
    }
  }
  for (int row = 0; row < Rows; ++row) add_partial(partial[row], sums + row * task_outputs);
}

/// For one row of activations and strips of one row. Mispredicting where each strip ends would
/// cost as much as multiplying it, so one loop runs through all, and notes its sum at every batch.
template <StripShape Shape>
[[gnu::noinline]] void add_record_in_one_run(const SparseRecord& record, const float* x,
                                             float* sums) {
  constexpr int most_batches = tile_rows * chunk_quads / Shape.quads;
  float goes_on[most_batches + tile_rows];  // 0 where a strip starts
  F32 so_far[most_batches + 1];
  int count = 0;
  for (const int batches : record.batches) count += batches;
  for (int i = 0; i <= count; i += tile_rows) write_line(goes_on + i, filled(splat(1.0F)));
  for (int strip = 0, start = 0; strip < tile_rows; start += record.batches[strip++])
    goes_on[start] = 0;

  const std::uint8_t* batch = first_strip(record);
  F32 sum = so_far[0] = F32{};
  const auto add_batch = [&](std::ptrdiff_t i) PACKMUL_INLINE_LAMBDA {
    F32 dot = vector_weights<Shape>(batch, 0) * vector_values<Shape>(batch, 0, x);
    PACKMUL_UNROLL
    for (int vector = 1; vector < batch_vectors<Shape>; ++vector) {
      dot = multiply_add(vector_weights<Shape>(batch, vector),
                         vector_values<Shape>(batch, vector, x), dot);
    }
    so_far[i + 1] = sum = multiply_add(sum, splat(goes_on[i]), dot);
    batch += Shape.batch_bytes;
  };
  constexpr int line_batches = line_bytes / Shape.batch_bytes;
  std::ptrdiff_t done = 0;
  for (; done + line_batches <= count; done += line_batches) {
    prefetch_batch<Shape>(batch);
    PACKMUL_UNROLL
    for (int i = 0; i < line_batches; ++i) add_batch(done + i);
  }
  for (; done < count; ++done) add_batch(done);

  FourF32 partial[tile_rows];
  for (int strip = 0, end = 0; strip < tile_rows; ++strip) {
    end += record.batches[strip];
    fold_strip<Shape>(so_far + end * (record.batches[strip] != 0), partial + strip);
  }
  add_partial(partial, sums);
}

inline void add_record(const SparseRecord& record, const float* x, std::int64_t row_stride,
                       int rows, float* sums) {
  with_shape(record, [&]<StripShape Shape>() {
    constexpr int most = larger(1, smaller(direct_float_rows, 8 / strip_vectors<Shape>));
    for_row_groups<most>(rows, [&]<int Rows>(int row) {
      if constexpr (Rows == 1 && Shape.height == 1) {
        add_record_in_one_run<Shape>(record, x + row * row_stride, sums + row * task_outputs);
      } else {
        add_float_record<Shape, Rows>(record, x + row * row_stride, row_stride,
                                      sums + row * task_outputs);
      }
    });
  });
}

inline void multiply_sparse_floats(const Task& task, std::int64_t row_stride) {
  // Rows that go together add up in another order than one alone.
  const int together = task.rows <= batch_invariant_rows ? 1 : direct_float_rows;
  for (int first = 0; first < task.rows; first += together) {
    for (std::int64_t chunk = 0; chunk < chunk_count(task.steps); ++chunk) {
      const float* x =
          static_cast<const float*>(task.activations) + first * row_stride + chunk * chunk_columns;
      for (int tile = 0; tile < task.tile_count; ++tile) {
        add_record(sparse_record(task, tile, chunk), x, row_stride,
                   smaller(together, task.rows - first), sums_at(task, first, tile));
      }
    }
  }
}

#if PACKMUL_HAS_INT8
inline void join_spans(const Int8Span* spans, int stride, int count, Int8Chunk& chunk) {
  chunk.scale = spans->scale;
  for (int first = 0; first < count * span_columns; first += span_columns, spans += stride) {
    const auto* codes = reinterpret_cast<const std::uint8_t*>(spans->codes);
    for (int i = 0; i < span_columns; i += lanes)
      write(chunk.codes + first + i, to_floats(read_signed_bytes(codes + i)));
    for (int i = 0; i < span_columns; i += vector_bytes)
      write(chunk.bytes + first + i, read<U32>(codes + i) ^ 0x80808080U);
  }
}

/// A chunk's products are whole numbers that float32 holds, so their order does not matter.
inline void multiply_sparse_chunks(const Task& task, std::int64_t row_chunks) {
  constexpr std::int64_t chunk_floats = sizeof(Int8Chunk) / sizeof(float);
  for (std::int64_t chunk = 0; chunk < chunk_count(task.steps); ++chunk) {
    const Int8Chunk* x = static_cast<const Int8Chunk*>(task.activations) + chunk;
    for (int tile = 0; tile < task.tile_count; ++tile) {
      const SparseRecord& record = sparse_record(task, tile, chunk);
#if PACKMUL_VECTOR_BYTES == 64
      if (record.shape == 0) {
        for (int row = 0; row < task.rows; ++row) {
          const Int8Chunk& own = x[row * row_chunks];
          add_looked_up_record(record, own.bytes, own.scale, sums_at(task, row, tile));
        }
        continue;
      }
#endif
      alignas(line_bytes) float dots[most_chunk_rows * task_outputs];
      for (int row = 0; row < task.rows; ++row) write_line(dots + row * task_outputs, Floats{});
      add_record(record, x->codes, row_chunks * chunk_floats, task.rows, dots);
      for (int row = 0; row < task.rows; ++row) {
        add_product(sums_at(task, row, tile), read_line<F32>(dots + row * task_outputs),
                    splat(x[row * row_chunks].scale));
      }
    }
  }
}
#endif

}  // namespace packmul::PACKMUL_ISA
