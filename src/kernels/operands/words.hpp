#pragma once

// Lays out a part of a factor in words, each of which holds neighbours along the depth. The first
// factor's words lie in a row for each output, and the second's in a lane. Whichever the storage
// does not give is a transposition away.

#include "kernels/operands/reader.hpp"
#include "kernels/simd/transpose.hpp"

namespace packmul::PACKMUL_ISA {

/// A kind of word says how `pack` vectors become one: with values that follow one another `along`
/// the vectors, or `across` them.
struct FloatWords {
  static constexpr int pack = 1;
  PACKMUL_INLINE static F32 along(const F32 (&values)[1]) { return values[0]; }
  PACKMUL_INLINE static F32 across(const F32 (&values)[1]) { return values[0]; }
};

#if PACKMUL_HAS_BF16
struct BFloatWords {
  static constexpr int pack = 2;
  PACKMUL_INLINE static F32 along(const F32 (&values)[2]) {
    return as<F32>(narrow_to_bfloats(values[0], values[1]));
  }
  PACKMUL_INLINE static F32 across(const F32 (&values)[2]) {
    return pair_bfloats(values[0], values[1]);
  }
};
#endif

/// Sixteen lines become sixteen lines. Strides count words.
PACKMUL_INLINE void transpose_square(const float* from, std::int64_t from_stride, float* to,
                                     std::int64_t to_stride) {
  for (int row = 0; row < tile_rows; row += lanes) {
    PACKMUL_UNROLL
    for (int word = 0; word < tile_rows; word += 4) {
      F32 columns[4];
      read_four_columns(from + row * from_stride, from_stride, word, columns);
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) write(to + (word + i) * to_stride + row, columns[i]);
    }
  }
}

/// Where the depth runs along stored rows: the words of 16 outputs, in rows `stride` apart.
template <class Kind>
void words_along(const SidePart& part, PieceReader& reader, int first, float* to, int stride) {
  const int words = padded_piece(part.depth) / Kind::pack;
  alignas(line_bytes) float values[span_columns];
  for (int output = first; output < first + tile_rows; ++output, to += stride) {
    if (output >= part.outputs) {
      __builtin_memset(to, 0, words * sizeof(float));
      continue;
    }
    reader.read_row(part.first_output + output, Kind::pack == 1 ? to : values);
    for (int word = 0; Kind::pack > 1 && word < words; word += lanes) {
      F32 run[Kind::pack];
      PACKMUL_UNROLL
      for (int i = 0; i < Kind::pack; ++i)
        run[i] = read<F32>(values + word * Kind::pack + i * lanes);
      write(to + word, Kind::along(run));
    }
  }
}

/// Where the depth runs down stored columns: 16 words of all outputs.
template <class Kind>
void words_across(const SidePart& part, PieceReader& reader, int first_word,
                  float (&to)[tile_rows][task_outputs]) {
  static_assert(task_outputs == piece_unit);
  alignas(line_bytes) float values[tile_rows][Kind::pack][task_outputs];
  for (int i = 0; i < tile_rows * Kind::pack; ++i) {
    const int depth = first_word * Kind::pack + i;
    float* row = values[i / Kind::pack][i % Kind::pack];
    if (depth < part.depth) {
      reader.read_row(part.first_depth + depth, row);
    } else {
      __builtin_memset(row, 0, sizeof values[0][0]);
    }
  }
  for (int word = 0; word < tile_rows; ++word) {
    PACKMUL_UNROLL
    for (int output = 0; output < task_outputs; output += lanes) {
      F32 run[Kind::pack];
      PACKMUL_UNROLL
      for (int i = 0; i < Kind::pack; ++i) run[i] = read<F32>(values[word][i] + output);
      write(to[word] + output, Kind::across(run));
    }
  }
}

/// Fills whole tiles of rows, `stride` words apart.
template <class Kind>
void fill_rows(const SidePart& part, float* rows, int stride) {
  if (!part.side->depth_in_rows) {
    PieceReader reader(*part.side, part.first_depth, part.depth);
    for (int first = 0; first < part.outputs; first += tile_rows)
      words_along<Kind>(part, reader, first, rows + first * stride, stride);
    return;
  }
  PieceReader reader(*part.side, part.first_output, part.outputs);
  alignas(line_bytes) float words[tile_rows][task_outputs];
  for (int word = 0; word * Kind::pack < part.depth; word += tile_rows) {
    words_across<Kind>(part, reader, word, words);
    for (int first = 0; first < part.outputs; first += tile_rows)
      transpose_square(words[0] + first, task_outputs, rows + first * stride + word, stride);
  }
}

/// Fills the panels of all of a task's tiles.
template <class Kind, class Panel>
void fill_lanes(const SidePart& part, Panel* panels) {
  constexpr int stride = Panel::tiles * tile_rows;
  const auto line = [=](int output, int word) PACKMUL_INLINE_LAMBDA {
    return reinterpret_cast<float*>(panels[output / stride].words[word]) + output % stride;
  };
  if (part.side->depth_in_rows) {
    PieceReader reader(*part.side, part.first_output, part.outputs);
    alignas(line_bytes) float words[tile_rows][task_outputs];
    for (int word = 0; word * Kind::pack < part.depth; word += tile_rows) {
      words_across<Kind>(part, reader, word, words);
      for (int i = 0; i < tile_rows; ++i) {
        PACKMUL_UNROLL
        for (int first = 0; first < task_outputs; first += tile_rows)
          write_line(line(first, word + i), read_line<F32>(words[i] + first));
      }
    }
    return;
  }
  PieceReader reader(*part.side, part.first_depth, part.depth);
  // The spare line spreads the rows over the cache's sets.
  alignas(line_bytes) float words[tile_rows][span_columns / Kind::pack + tile_rows];
  constexpr int row_stride = sizeof words[0] / sizeof(float);
  for (int first = 0; first / stride * stride < part.outputs; first += tile_rows) {
    words_along<Kind>(part, reader, first, words[0], row_stride);
    for (int word = 0; word * Kind::pack < part.depth; word += tile_rows)
      transpose_square(words[0] + word, row_stride, line(first, word), stride);
  }
}

}  // namespace packmul::PACKMUL_ISA
