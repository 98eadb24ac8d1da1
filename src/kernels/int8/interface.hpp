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

/// A chunk of one row as a sum of planes: each its step times its codes less 128.
struct alignas(line_bytes) SplitChunk {
  std::uint8_t codes[2][chunk_columns];
  float steps[2];
  /// 0 if the chunk needs float32.
  int planes;
};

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
  /// The activations are whole rows of float32, `row_stride` values apart. `split` is null, or has
  /// each chunk of each such row, and then serves where it is quicker.
  void (*multiply_sparse_floats)(const Task&, std::int64_t row_stride,
                                 const SplitChunk* split) = nullptr;
  /// `are_codes` says that the values are whole numbers in a signed byte, to be kept exactly.
  void (*split_chunk)(const float* values, int columns, bool are_codes, SplitChunk&) = nullptr;
  /// The activations are groups, `group_stride` bytes apart. With `in_ints`, their scales do not
  /// count, and the sums are int32.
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
