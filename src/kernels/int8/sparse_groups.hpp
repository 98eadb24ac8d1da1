#pragma once

// The sparse product in int8. Each row of activations has a lane, so a word of weights meets whole
// vectors, and no lane ever multiplies a zero block.

#include "kernels/int8/strips.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr int group_vectors = group_rows / lanes;

PACKMUL_INLINE int vectors_for(int rows) { return (rows + lanes - 1) / lanes; }

PACKMUL_INLINE std::int64_t group_chunk_bytes(int vectors) {
  return group_scale_bytes + chunk_quads * vectors * vector_bytes;
}

inline void interleave_chunk(const Int8Span* spans, int task_rows, int rows, std::int64_t steps,
                             std::int64_t chunk, std::uint8_t* group) {
  const int vectors = vectors_for(rows);
  std::uint8_t* next = group + chunk * group_chunk_bytes(vectors);
  for (int row = 0; row < group_rows; ++row)
    write(next + 4 * row, row < rows ? spans[chunk * chunk_spans * task_rows + row].scale : 0.0F);
  next += group_scale_bytes;
  const std::int64_t end = smaller(span_count(steps), (chunk + 1) * chunk_spans);
  for (std::int64_t span = chunk * chunk_spans; span < end; ++span) {
    const int quads = steps_in_span(steps, span) * step_quads;
    for (int vector = 0; vector < vectors; ++vector) {
      const auto* words = reinterpret_cast<const float*>(spans + span * task_rows + vector * lanes);
      for (int quad = 0; quad < quads; quad += 4) {
        F32 columns[4];
        read_four_columns(words, sizeof(Int8Span) / sizeof(float), quad, columns);
        PACKMUL_UNROLL
        for (int i = 0; i < 4; ++i) {
          write(next + ((quad + i) * vectors + vector) * vector_bytes,
                as<U32>(columns[i]) ^ (byte_bias * each_byte));
        }
      }
    }
    next += quads * vectors * vector_bytes;
  }
}

/// One chunk of a group of activations, and the sums of one tile's outputs with it.
struct GroupChunk {
  const std::uint8_t* scales;
  int vectors;
  bool in_ints;
  F32 (*sums)[group_vectors];
  const std::uint8_t* upcoming;  // a part of the next chunk, to prefetch
};

/// Runs of `Vector`'s elements from `a` and `b` in turn, each in its own place.
template <class Vector>
PACKMUL_INLINE U32 alternate(U32 a, U32 b) {
  constexpr int count = sizeof(Vector) / sizeof(Vector{}[0]);
#if PACKMUL_HAS_NEON
  return vbslq_u32(splat(count == vector_bytes ? 0x00FF00FFU : 0xFFFFU), a, b);
#else
  return [&]<int... Lane>(std::integer_sequence<int, Lane...>) PACKMUL_INLINE_LAMBDA {
    return as<U32>(
        __builtin_shufflevector(as<Vector>(a), as<Vector>(b), (Lane + Lane % 2 * count)...));
  }
  (std::make_integer_sequence<int, count>{});
#endif
}

template <StripShape Shape>
PACKMUL_INLINE U32 quad_codes(const std::uint8_t* batch, int quad, const std::uint8_t* x,
                              std::size_t stride) {
  const auto at = [=](int place)
                      PACKMUL_INLINE_LAMBDA { return read<U32>(x + batch[place] * stride); };
  if constexpr (Shape.whole_quads) {
    return at(quad);
  } else {
    return alternate<U8>(alternate<U16>(at(4 * quad), at(4 * quad + 2)),
                         alternate<U16>(at(4 * quad + 1), at(4 * quad + 3)));
  }
}

/// The dot products of `Outputs` rows of a strip with `Vectors` of activations.
template <StripShape Shape, int Outputs, int Vectors>
class StripDots {
 public:
  PACKMUL_INLINE explicit StripDots(const std::int32_t* offsets) {
    PACKMUL_UNROLL
    for (int i = 0; i < chains * count; ++i)
      dots_[i] = byte_bias != 0 && i < count ? broadcast_word(offsets + i / Vectors) : U32{};
  }

  /// A `Hot` batch takes even and odd columns apart, so that no pair saturates.
  template <bool Hot>
  PACKMUL_INLINE void add(const std::uint8_t* batch, int first_output, const std::uint8_t* x,
                          std::size_t stride) {
    const std::uint8_t* words = batch + Shape.index_bytes + 4 * first_output;
    PACKMUL_UNROLL
    for (int quad = 0; quad < Shape.quads; ++quad) {
      PACKMUL_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        const U32 codes = quad_codes<Shape>(batch, quad, x + vector * vector_bytes, stride);
        PACKMUL_UNROLL
        for (int output = 0; output < Outputs; ++output) {
          const std::uint8_t* word = words + 4 * (quad * Shape.height + output);
          U32& dot = dots_[quad % chains * count + output * Vectors + vector];
          if constexpr (Hot) {
            const U32 weights = broadcast_word(word);
            dot = add_dot_bytes(dot, codes, weights & 0x00FF00FFU);
            dot = add_dot_bytes(dot, codes, weights & 0xFF00FF00U);
          } else {
            dot = add_dot_shared(dot, codes, shared_word<U32>(word));
          }
          pin(dot);
        }
      }
    }
  }

  PACKMUL_INLINE void add_to(const GroupChunk& x, int first_output, int first_vector) const {
    PACKMUL_UNROLL
    for (int i = 0; i < count; ++i) {
      U32 dot = dots_[i];
      PACKMUL_UNROLL
      for (int chain = 1; chain < chains; ++chain) dot += dots_[chain * count + i];
      const int vector = first_vector + i % Vectors;
      F32& sum = x.sums[first_output + i / Vectors][vector];
      sum = x.in_ints
                ? as<F32>(as<U32>(sum) + dot)
                : multiply_add(to_floats(dot), read<F32>(x.scales + vector * vector_bytes), sum);
    }
  }

 private:
  static constexpr int count = Outputs * Vectors;
  /// Enough independent sums to hide the latency of VNNI.
  static constexpr int chains = has_vnni ? larger(1, smaller(Shape.quads, 8 / count)) : 1;

  U32 dots_[chains * count];
};

template <StripShape Shape, int Vectors>
[[gnu::noinline]] void add_group_record(const SparseRecord& record, const GroupChunk x,
                                        int first_vector) {
  constexpr int outputs = smaller(Shape.height, 8);
  // Whole quads take all of a group's vectors at once.
  const std::size_t stride = (Shape.whole_quads ? Vectors : x.vectors) * vector_bytes;
  const std::uint8_t* codes = x.scales + group_scale_bytes + first_vector * vector_bytes;
  const std::uint8_t* start = first_strip(record);
#pragma GCC unroll 1
  for (int output = 0; output < tile_rows; output += outputs) {
    constexpr int share = Vectors * vector_bytes * chunk_quads / task_outputs * outputs;
    prefetch<share, Cache::Second>(x.upcoming,
                                   (first_vector * tile_rows / Vectors + output) / outputs * share);
    const int strip = output / Shape.height;
    const std::uint8_t* batch = start;
    const std::uint8_t* end = start + record.batches[strip] * Shape.batch_bytes;
    StripDots<Shape, outputs, Vectors> dots(record.offsets + output);
    if constexpr (!has_vnni) {
      const std::uint8_t* cold = start + record.hot_batches[strip] * Shape.batch_bytes;
      for (; batch != cold; batch += Shape.batch_bytes)
        dots.template add<true>(batch, output % Shape.height, codes, stride);
    }
    for (; batch != end; batch += Shape.batch_bytes) {
      prefetch_batch<Shape>(batch);
      dots.template add<false>(batch, output % Shape.height, codes, stride);
    }
    dots.add_to(x, output, first_vector);
    if ((output + outputs) % Shape.height == 0) start = end;
  }
}

inline void multiply_sparse_groups(const Task& task, std::int64_t group_stride, bool in_ints) {
  constexpr int most_sums = vector_registers / 2;
  const auto* group = static_cast<const std::uint8_t*>(task.activations);
  const std::int64_t chunks = chunk_count(task.steps);
  for (int first = 0; first < task.rows; first += group_rows, group += group_stride) {
    const int rows = smaller(group_rows, task.rows - first);
    const int vectors = vectors_for(rows);
    F32 sums[task_outputs][group_vectors] = {};
    for (int vector = 0; !in_ints && vector < vectors; ++vector) {
      for (int output = 0; output < task.tile_count * tile_rows; output += 4) {
        F32 columns[4];
        read_four_columns(sums_at(task, first + vector * lanes, 0), task_outputs, output, columns);
        for (int i = 0; i < 4; ++i) sums[output + i][vector] = columns[i];
      }
    }
    for (std::int64_t chunk = 0; chunk < chunks; ++chunk) {
      const std::uint8_t* scales = group + chunk * group_chunk_bytes(vectors);
      const std::int64_t size = group_chunk_bytes(vectors);
      const std::uint8_t* next = chunk + 1 < chunks ? scales + size : group + group_stride;
      for (int tile = 0; tile < task.tile_count; ++tile) {
        const SparseRecord& record = sparse_record(task, tile, chunk);
        const GroupChunk x{scales, vectors, in_ints, sums + tile * tile_rows,
                           next + tile * size / task_tiles};
        with_shape(record, [&]<StripShape Shape>() {
          constexpr int most = smaller(group_vectors, most_sums / smaller(Shape.height, 8));
          for_row_groups<most>(vectors, [&]<int Vectors>(int vector) {
            add_group_record<Shape, Vectors>(record, x, vector);
          });
        });
      }
    }
    for (int output = 0; output < task.tile_count * tile_rows; output += lanes) {
      for (int row = 0; row < rows; row += 4) {
        F32 columns[4];
        read_four_columns(reinterpret_cast<const float*>(sums + output), group_rows, row, columns);
        for (int i = 0; i < smaller(4, rows - row); ++i)
          write(sums_at(task, first + row + i, 0) + output, columns[i]);
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
