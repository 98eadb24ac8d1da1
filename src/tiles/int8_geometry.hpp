#pragma once

// The private layout of int8 and sparse_int8. docs/architecture.md draws it.
//
// Each tile starts with a head. A dense tile goes on with steps of codes. A sparse one has a record
// for each chunk, and what those point to follows the last tile.

#include <cstdint>

#include "tiles/geometry.hpp"

namespace packmul {

struct TileHead {
  float scales[tile_rows];
  /// Of each row's codes, which a zero point of the activations multiplies.
  std::int32_t sums[tile_rows];
};

/// A byte can number a chunk's quads, and float32 holds any sum of its products of signed bytes.
inline constexpr int chunk_columns = 1024;
inline constexpr int chunk_quads = chunk_columns / 4;
inline constexpr int chunk_steps = chunk_columns / step_columns;
inline constexpr int dense_chunk_bytes = chunk_quads * line_bytes;

/// A strip is `height` rows that share their indices. It is stored in batches: the indices of some
/// quads, then for each quad a word of codes for each row. Unused places hold zeros.
///
/// A whole quad is four neighbouring columns, with one index. Otherwise each byte has an index of
/// its own, and byte `i` stands for column `4 * index + i`.
struct StripShape {
  int height;
  bool whole_quads;
  int quads;
  int index_bytes;
  int batch_bytes;

  consteval StripShape(int rows, bool are_whole)
      : height(rows),
        whole_quads(are_whole),
        quads(rows == 1 ? 4 : 2),
        index_bytes(are_whole ? quads : 4 * quads),
        batch_bytes(index_bytes + 4 * quads * rows) {}
};

inline constexpr int strip_shape_count = 6;
inline constexpr StripShape strip_shapes[strip_shape_count]{{1, true},  {16, false}, {8, false},
                                                            {4, false}, {2, false},  {1, false}};

/// One chunk of one tile, in whichever shape of strips is smallest for it.
struct SparseRecord {
  /// -128 times the sum of each row's codes: kernels add 128 to the activations.
  std::int32_t offsets[tile_rows];
  /// From this record to its first strip, in bytes.
  std::int64_t distance;
  std::uint8_t batches[tile_rows];
  /// A strip's first batches hold the pairs of codes that could overflow a sum in int16.
  std::uint8_t hot_batches[tile_rows];
  std::uint64_t shape;
};

}  // namespace packmul
