#pragma once

// The vector layer for any processor. It has no integer dot product, so `fast` runs as `exact`.

#include "formats/half.hpp"
#include "kernels/simd/types.hpp"

#define PACKMUL_HAS_INT8 0
#define PACKMUL_HAS_BF16 0
#define PACKMUL_HAS_AMX 0
#define PACKMUL_HAS_VBMI 0

namespace packmul::PACKMUL_ISA {

inline constexpr int stream_tiles = 4;
inline constexpr int stream_prefetch = 0;
inline constexpr int direct_float_rows = 1;
inline constexpr RegisterTile float_tile{.rows = 2, .tiles = 1};

template <class Vector>
PACKMUL_INLINE void pin(Vector& /*unused*/) {}

PACKMUL_INLINE U32 broadcast_word(const void* from) { return U32{} + read<std::uint32_t>(from); }

PACKMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }

PACKMUL_INLINE F32 widen_halves(HalfU16 shorts) {
  const U32 halves = __builtin_convertvector(shorts, U32);
  const U32 magnitude = halves & 0x7FFFU;
  const auto exponent = as<I32>(magnitude >> 10);
  const U32 normal = (magnitude << 13) + (112U << 23) + (as<U32>(exponent == 31) & (112U << 23));
  const auto subnormal = as<U32>(__builtin_convertvector(as<I32>(magnitude), F32) * 0x1p-24F);
  return as<F32>((halves ^ magnitude) << 16 | (exponent == 0 ? subnormal : normal));
}

PACKMUL_INLINE U32 read_bytes(const std::uint8_t* from) {
  return U32{from[0], from[1], from[2], from[3]};
}

PACKMUL_INLINE U32 read_signed_bytes(const std::uint8_t* from) {
  return as<U32>(as<I32>(read_bytes(from) << 24) >> 24);
}

PACKMUL_INLINE U32 read_shorts(const std::uint8_t* from) {
  return __builtin_convertvector(read<HalfU16>(from), U32);
}

PACKMUL_INLINE HalfU16 read_bytes_as_shorts(const std::uint8_t* from) {
  return __builtin_convertvector(read_signed_bytes(from), HalfU16);
}

PACKMUL_INLINE F32 look_up_floats(const float* table, U32 indices) {
  indices &= 15;
  return F32{table[indices[0]], table[indices[1]], table[indices[2]], table[indices[3]]};
}

PACKMUL_INLINE U32 join(const FourU32 (&fours)[1]) { return fours[0]; }

template <bool Last>
PACKMUL_INLINE U32 pair_bytes(U32 low, U32 high) {
  constexpr int at = Last ? 8 : 0;
  return as<U32>(__builtin_shufflevector(as<U8>(low), as<U8>(high), at, at + 16, at + 1, at + 17,
                                         at + 2, at + 18, at + 3, at + 19, at + 4, at + 20, at + 5,
                                         at + 21, at + 6, at + 22, at + 7, at + 23));
}

PACKMUL_INLINE void write_bytes(std::uint8_t* to, U32 words) {
  for (int i = 0; i < lanes; ++i) to[i] = static_cast<std::uint8_t>(words[i]);
}

PACKMUL_INLINE void write_halves(std::uint8_t* to, F32 values) {
  for (int i = 0; i < lanes; ++i) write(to + 2 * i, float_to_half(values[i]));
}

PACKMUL_INLINE U32 look_up(U32 table, U32 indices) {
  // Sixteen comparisons beat sixteen loads, and need no instruction that some processors lack.
  U8 found{};
  PACKMUL_UNROLL
  for (std::uint8_t i = 0; i < 16; ++i) {
    const auto entry = static_cast<std::uint8_t>(table[i / 4] >> (i % 4 * 8));
    found |= as<U8>((as<U8>(indices) & 15) == i) & entry;
  }
  return as<U32>(found);
}

PACKMUL_INLINE U32 byte_of(U32 words, int index) { return words >> (8 * index) & 0xFFU; }

// simd/shuffles.hpp says what the rest do.

PACKMUL_INLINE U32 pick_bytes(U32 words, std::uint32_t pattern) {
  U32 picked{};
  PACKMUL_UNROLL
  for (int shift = 0; shift < 32; shift += 8) {
    const auto index = static_cast<int>(pattern >> shift & 0xFF);
    if (index < 4) picked |= byte_of(words, index) << shift;
  }
  return picked;
}

PACKMUL_INLINE U32 shorts_of(U32 words, int low, int high) {
  return byte_of(words, low) | byte_of(words, high) << 16;
}

PACKMUL_INLINE U32 low_bytes_times(U32 shorts, std::uint16_t factor) {
  return as<U32>((as<U16>(shorts) & 0xFF) * factor);
}

PACKMUL_INLINE U32 high_bytes_times(U32 shorts, std::uint16_t factor) {
  return as<U32>((as<U16>(shorts) >> 8) * factor);
}

}  // namespace packmul::PACKMUL_ISA
