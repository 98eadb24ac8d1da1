#pragma once

// Operations that only NEON has better instructions for. Include it after any other layer.

#include "kernels/simd/types.hpp"

namespace packmul::PACKMUL_ISA {

inline constexpr int vector_registers = vector_bytes == 64 ? 32 : 16;

/// A dot product of bytes takes its first factor unsigned, so signed values must have this added.
inline constexpr int byte_bias = 128;

/// A factor that all lanes share, as the operations that end in `_shared` take it.
template <class Vector>
PACKMUL_INLINE Vector shared_word(const void* from) {
  return as<Vector>(broadcast_word(from));
}

PACKMUL_INLINE F32 shared_float(float value) { return value - F32{}; }

inline constexpr auto& multiply_add_shared = multiply_add;
#if PACKMUL_HAS_INT8
inline constexpr auto& add_dot_shared = add_dot_bytes;
#endif

/// The low or the high nibble of each byte, as `look_up` takes it. Bit 3 of each must be clear.
PACKMUL_INLINE U32 nibble_indices(U32 words, int nibble) { return words >> (4 * nibble); }

/// The high bytes of the uint16 of both, in turn.
PACKMUL_INLINE U32 high_bytes(U32 even, U32 odd) {
  return as<U32>(as<U16>(even) >> 8) | (odd & 0xFF00FF00U);
}

}  // namespace packmul::PACKMUL_ISA
