#pragma once

// The vector layer for any processor. It has no integer dot product, so `fast` runs as `exact`.

#include "formats/half.hpp"
#include "kernels/simd/types.hpp"

#define PACKMUL_HAS_INT8 0
#define PACKMUL_HAS_BF16 0

namespace packmul::PACKMUL_ISA {

inline constexpr int direct_float_rows = 1;
inline constexpr RegisterTile float_tile{.rows = 2, .tiles = 1};

template <class Vector>
PACKMUL_INLINE void pin(Vector& /*unused*/) {}

PACKMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

PACKMUL_INLINE F32 read_halves(const std::uint8_t* from) {
  U32 halves;
  for (int i = 0; i < lanes; ++i) halves[i] = read<std::uint16_t>(from + 2 * i);
  const U32 magnitude = halves & 0x7FFFU;
  const auto exponent = as<I32>(magnitude >> 10);
  const U32 normal = (magnitude << 13) + (112U << 23) + (as<U32>(exponent == 31) & (112U << 23));
  const auto subnormal = as<U32>(__builtin_convertvector(as<I32>(magnitude), F32) * 0x1p-24F);
  return as<F32>((halves ^ magnitude) << 16 | (exponent == 0 ? subnormal : normal));
}

PACKMUL_INLINE void write_halves(std::uint8_t* to, F32 values) {
  for (int i = 0; i < lanes; ++i) write(to + 2 * i, float_to_half(values[i]));
}

inline U32 look_up(U32 table, U32 indices) {
  using Bytes [[gnu::vector_size(vector_bytes)]] = std::uint8_t;
  Bytes found;
  for (int i = 0; i < vector_bytes; ++i) found[i] = as<Bytes>(table)[as<Bytes>(indices)[i]];
  return as<U32>(found);
}

PACKMUL_INLINE U32 byte_of(U32 words, int index) { return words >> (8 * index) & 0xFFU; }

}  // namespace packmul::PACKMUL_ISA
