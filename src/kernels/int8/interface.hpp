#pragma once

// What only int8 and sparse_int8 need of a back end. Like kernels/interface.hpp, it holds no code.

#include "kernels/interface.hpp"
#include "tiles/int8_geometry.hpp"

namespace packmul {

inline constexpr int chunk_spans = chunk_columns / span_columns;

/// The sparse kernel for many rows gives each a lane, and takes so many at a time. The last group
/// may be narrower. For each chunk, a group has a scale for each of `group_rows`, then for each
/// quad a word of each row's codes plus the vector layer's `byte_bias`.
inline constexpr int group_rows = 32;
inline constexpr int group_scale_bytes = group_rows * sizeof(float);

/// One span of one row of uint8 less 128. In each quad, the even columns come first.
struct alignas(line_bytes) ShortSpan {
  std::int16_t codes[span_columns];
  /// -128 times the sum of all codes, less the products of their pairs.
  std::uint32_t total;
};

/// A chunk of one row in 8 bits, as the sparse kernels for few rows take it.
struct alignas(line_bytes) Int8Chunk {
  float codes[chunk_columns];
  /// The same plus 128.
  std::uint8_t bytes[chunk_columns];
  float scale;
};

/// Up to this many rows, Int8Chunks beat groups, most of whose lanes would be empty.
inline constexpr int most_chunk_rows = 4;

/// Makes a span of activations from `span_columns` uint8, less 128.
using SpanMaker = void (*)(const std::uint8_t* codes, void* span);

/// What turns the int32 sums of `task_outputs` outputs into `(sum + correction + offset) * factor`.
struct OutputTerms {
  std::uint32_t corrections[task_outputs];
  float offsets[task_outputs];
  float factors[task_outputs];
};

/// A back end leaves null what it lacks. Sums are those of a Task.
struct Int8Kernels {
  /// The activations are whole rows of float32, `row_stride` values apart.
  void (*multiply_sparse_floats)(const Task&, std::int64_t row_stride) = nullptr;
  /// The activations are Int8Chunks, `row_chunks` for each row. Sums have the bits of those that
  /// `multiply_sparse_groups` gives.
  void (*multiply_sparse_chunks)(const Task&, std::int64_t row_chunks) = nullptr;
  /// Joins `count` spans, `stride` apart, that share their scale.
  void (*join_spans)(const Int8Span* spans, int stride, int count, Int8Chunk&) = nullptr;
  /// The activations are groups, `group_stride` bytes apart. With `in_ints`, their scales do not
  /// count, and it sets the sums, in int32. Otherwise it reads them for whole vectors of rows.
  void (*multiply_sparse_groups)(const Task&, std::int64_t group_stride, bool in_ints) = nullptr;
  /// Fills one chunk of a group of `rows`, from spans that lie as in a Task of `task_rows`.
  void (*interleave)(const Int8Span* spans, int task_rows, int rows, std::int64_t steps,
                     std::int64_t chunk, std::uint8_t* group) = nullptr;
  /// For dense tiles and ShortSpans, where sums of bytes would saturate.
  Product multiply_shorts = nullptr;

  SpanMaker make_bytes = nullptr;
  SpanMaker make_shorts = nullptr;
  SpanMaker make_floats = nullptr;

  void (*scale_tile)(float* sums, int rows, const float* scales) = nullptr;
  /// Adds whole numbers to `totals`, and clears them.
  void (*flush)(float* sums, int rows, std::uint32_t* totals) = nullptr;
  void (*apply)(const std::uint32_t* totals, int rows, const OutputTerms&, float* sums) = nullptr;
  /// Rounds one row, adds `zero_point`, and clamps the codes to `lowest` and 255.
  void (*requantize)(const float* sums, int zero_point, int lowest, std::uint8_t* codes) = nullptr;
};

}  // namespace packmul
