#pragma once

// How kernels walk sparse tiles.

#include "kernels/int8/interface.hpp"
#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

PACKMUL_INLINE std::int64_t chunk_count(std::int64_t steps) {
  return (steps + chunk_steps - 1) / chunk_steps;
}

PACKMUL_INLINE const SparseRecord& sparse_record(const Task& task, int tile, std::int64_t chunk) {
  const auto* record =
      reinterpret_cast<const SparseRecord*>(task.tiles + tile * task.tile_stride) + chunk;
  prefetch<4 * line_bytes>(record, 8 * line_bytes);  // on into the next tile
  return *record;
}

PACKMUL_INLINE const std::uint8_t* first_strip(const SparseRecord& record) {
  return reinterpret_cast<const std::uint8_t*>(&record) + record.distance;
}

/// Calls `body.operator()<Shape>()` with the shape of the record's strips.
template <int Index = 0, class Body>
PACKMUL_INLINE void with_shape(const SparseRecord& record, Body body) {
  if constexpr (Index + 1 < strip_shape_count) {
    if (static_cast<int>(record.shape) != Index) return with_shape<Index + 1>(record, body);
  }
  body.template operator()<strip_shapes[Index]>();
}

/// Strips lie end to end, so this reaches the next ones, and the next chunk's.
template <StripShape Shape>
PACKMUL_INLINE void prefetch_batch(const std::uint8_t* batch) {
  prefetch<Shape.batch_bytes>(batch, 1024);
}

}  // namespace packmul::PACKMUL_ISA
