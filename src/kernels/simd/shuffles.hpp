#pragma once

// Operations for any layer whose `look_up` is one instruction. Include it after that.

#include "kernels/simd/types.hpp"

namespace packmul::PACKMUL_ISA {

/// Rearranges the bytes within each word. Each byte of `pattern` is 0 to 3, or 0x80 for a zero.
PACKMUL_INLINE U32 pick_bytes(U32 words, std::uint32_t pattern) {
  U32 indices{};
  PACKMUL_UNROLL
  for (int i = 0; i < lanes; ++i) indices[i] = pattern + i % 4 * 0x04040404U;
  return look_up(words, indices);
}

PACKMUL_INLINE U32 byte_of(U32 words, int index) {
  if (index == 0) return words & 0xFFU;
  if (index == 3) return words >> 24;
  return pick_bytes(words, 0x80808000U + index);
}

/// Two bytes of each word, as its two uint16.
PACKMUL_INLINE U32 shorts_of(U32 words, int low, int high) {
  return pick_bytes(words, 0x80008000U + low + (high << 16));
}

/// One byte of each uint16, times a factor below 128.
PACKMUL_INLINE U32 low_bytes_times(U32 shorts, std::uint16_t factor) {
  return dot_byte_pairs(shorts, U32{} + factor * 0x00010001U);
}

PACKMUL_INLINE U32 high_bytes_times(U32 shorts, std::uint16_t factor) {
  return dot_byte_pairs(shorts, U32{} + factor * 0x01000100U);
}

}  // namespace packmul::PACKMUL_ISA
