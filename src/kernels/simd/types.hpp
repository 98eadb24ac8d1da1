#pragma once

// The processor's vectors, as the compiler's own vector types: arithmetic, shifts and comparisons
// need no intrinsics. The build sets PACKMUL_ISA, the namespace, and PACKMUL_VECTOR_BYTES. Arm's
// layer is chosen by name, since its instructions may be there without any flag.

#include <cstdint>

#ifndef PACKMUL_HAS_NEON
#define PACKMUL_HAS_NEON 0
#endif
#ifndef PACKMUL_HAS_SDOT
#define PACKMUL_HAS_SDOT 0
#endif

#define PACKMUL_INLINE [[gnu::always_inline]] inline
#define PACKMUL_INLINE_LAMBDA __attribute__((always_inline))
#define PACKMUL_UNROLL _Pragma("GCC unroll 32")

namespace packmul::PACKMUL_ISA {

inline constexpr int vector_bytes = PACKMUL_VECTOR_BYTES;
inline constexpr int lanes = vector_bytes / 4;

using F32 [[gnu::vector_size(vector_bytes)]] = float;
using I32 [[gnu::vector_size(vector_bytes)]] = std::int32_t;
using U32 [[gnu::vector_size(vector_bytes)]] = std::uint32_t;
using U16 [[gnu::vector_size(vector_bytes)]] = std::uint16_t;
using U8 [[gnu::vector_size(vector_bytes)]] = std::uint8_t;
using FourU32 [[gnu::vector_size(16)]] = std::uint32_t;
using HalfU16 [[gnu::vector_size(vector_bytes / 2)]] = std::uint16_t;  // one for each lane

template <class To, class From>
PACKMUL_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
PACKMUL_INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
PACKMUL_INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

/// The rows and tiles whose sums a kernel keeps in registers.
struct RegisterTile {
  int rows;
  int tiles;
};

}  // namespace packmul::PACKMUL_ISA
