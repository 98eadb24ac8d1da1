#pragma once

// How kernels walk rows, spans and memory.

#include "kernels/interface.hpp"
#include "kernels/simd/line.hpp"
#if PACKMUL_HAS_AMX
#include "kernels/simd/amx.hpp"
#endif
#if PACKMUL_HAS_SDOT
#include "kernels/simd/i8mm.hpp"
#endif

namespace packmul::PACKMUL_ISA {

template <int Most, class Body>
PACKMUL_INLINE void with_constant(int count, int row, Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, row, body);
  }
  body.template operator()<Most>(row);
}

/// Calls `body.operator()<Count>(first_row)` for groups of at most `Most` rows. The last two groups
/// share what is left, because a nearly empty one wastes most of a pass over the weights.
template <int Most, class Body>
PACKMUL_INLINE void for_row_groups(int rows, Body body) {
  for (int row = 0; row < rows;) {
    const int left = rows - row;
    const int count = left > Most && left < 2 * Most ? (left + 1) / 2 : smaller(left, Most);
    with_constant<Most>(count, row, body);
    row += count;
  }
}

PACKMUL_INLINE std::int64_t span_count(std::int64_t steps) {
  return (steps + span_steps - 1) / span_steps;
}

PACKMUL_INLINE int steps_in_span(std::int64_t steps, std::int64_t span) {
  return static_cast<int>(smaller<std::int64_t>(span_steps, steps - span * span_steps));
}

PACKMUL_INLINE float* sums_at(const Task& task, int row, int tile) {
  return task.sums + row * task_outputs + tile * tile_rows;
}

PACKMUL_INLINE U32 lane_indices() {
  U32 indices{};
  PACKMUL_UNROLL
  for (int i = 0; i < lanes; ++i) indices[i] = i;
  return indices;
}

/// The high half of each is random enough to round by, also for consecutive indices.
PACKMUL_INLINE U32 random_bits(U32 indices) {
  const U32 spread = indices * 0x9E3779B9U;
  return (spread ^ spread >> 15) * 0x85EBCA6BU;
}

/// Hides where a pointer or an integer came from. The compiler would hoist loads and offsets out of
/// a loop, only to spill them.
template <class T>
PACKMUL_INLINE void forget(T& value) {
  __asm__ volatile("" : "+r"(value));
}

/// The order in which a loop takes streams: 0, 1, 3, 2. At even strides a prefetcher would guess
/// further ones, and on Zen 5 spend half of the bandwidth on them.
PACKMUL_INLINE int stream_in_turn(int turn) { return turn ^ (turn >> 1); }

/// As `__builtin_prefetch` numbers them.
enum class Cache : std::uint8_t { Second = 2, First = 3 };

/// Asks for `Bytes` that start `distance` past `base`. They need not exist.
template <int Bytes, Cache Into = Cache::First>
PACKMUL_INLINE void prefetch(const void* base, std::size_t distance) {
  PACKMUL_UNROLL
  for (int byte = 0; byte < Bytes; byte += line_bytes) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + distance + byte;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, static_cast<int>(Into));
  }
}

}  // namespace packmul::PACKMUL_ISA
