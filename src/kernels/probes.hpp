#pragma once

// Loops that do nothing but read memory or multiply, to measure the machine's limits.

#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

template <class T>
PACKMUL_INLINE void keep(const T& value) {
  __asm__ volatile("" : : "m"(value));
}

template <int Streams>
PACKMUL_INLINE Words read_streams(const std::uint8_t* bytes, std::size_t size, int distance) {
  constexpr int run = read_unit / most_read_streams;
  const std::size_t length = size / Streams;
  Words seen{};
  for (std::size_t done = 0; done < length; done += run) {
    PACKMUL_UNROLL
    for (int stream = 0; stream < Streams; ++stream) {
      const std::uint8_t* lines = bytes + stream * length + done;
      if (distance > 0) prefetch<run>(lines, distance);
      PACKMUL_UNROLL
      for (int i = 0; i < run; i += line_bytes) seen = seen ^ read_line<U32>(lines + i);
    }
  }
  return seen;
}

inline std::uint32_t read_memory(const std::uint8_t* bytes, std::size_t size, ReadPattern pattern) {
  const Words seen = pattern.interleaved
                         ? read_streams<most_read_streams>(bytes, size, pattern.prefetch_distance)
                         : read_streams<1>(bytes, size, pattern.prefetch_distance);
  std::uint32_t all = 0;
  for (int i = 0; i < tile_rows; ++i) all ^= seen.part[i / lanes][i % lanes];
  return all;
}

/// `Step(sum, factor)` does `Products` multiplications in each lane.
template <class Vector, auto Step, int Products>
PACKMUL_INLINE double spin(std::int64_t rounds) {
  constexpr int chains = vector_registers * 3 / 4;
  Vector operand{};
  Vector sums[chains] = {};
  __asm__ volatile("" : "+m"(operand), "+m"(sums));
  Vector factor = operand;
  Vector running[chains];
  PACKMUL_UNROLL
  for (int i = 0; i < chains; ++i) running[i] = sums[i];
  for (std::int64_t round = 0; round < rounds; ++round) {
    PACKMUL_UNROLL
    for (Vector& sum : running) {
      sum = Step(sum, factor);
      pin(sum);
    }
  }
  PACKMUL_UNROLL
  for (int i = 0; i < chains; ++i) sums[i] = running[i];
  keep(sums);
  return 2.0 * Products * lanes * chains * static_cast<double>(rounds);
}

// Each step multiplies its own sum, so that no product can be computed once for all.

PACKMUL_INLINE F32 float_step(F32 sum, F32 factor) { return multiply_add(sum, factor, sum); }

#if PACKMUL_HAS_INT8
PACKMUL_INLINE U32 int8_step(U32 sum, U32 factor) {
#if PACKMUL_HAS_NEON && !PACKMUL_HAS_SDOT
  // Panels narrow each factor once for many products.
  const HalfU16 half = vget_low_u16(as<U16>(factor));
  sum = add_dot_halves(sum, vget_low_u16(as<U16>(sum)), half);
  return add_dot_halves(sum, vget_low_u16(as<U16>(sum)), half);
#else
  return has_vnni ? add_dot_bytes(sum, sum, factor) : add_shorts(sum, dot_byte_pairs(sum, factor));
#endif
}
#endif

#if PACKMUL_HAS_SDOT
PACKMUL_INLINE U32 i8mm_step(U32 sum, U32 factor) { return add_dot_pairs(sum, factor, factor); }

PACKMUL_I8MM inline double spin_i8mm(std::int64_t rounds) {
  return spin<U32, i8mm_step, 8>(rounds);
}
#endif

#if PACKMUL_HAS_BF16
PACKMUL_INLINE F32 bfloat_step(F32 sum, F32 factor) { return add_dot_bfloats(factor, factor, sum); }
#endif

#if PACKMUL_HAS_AMX
template <bool BFloat>
double spin_amx(std::int64_t rounds) {
  constexpr int products_in_a_word = BFloat ? 2 : 4;
  const std::int64_t blocks = rounds / 8;
  MatrixUnit().spin<BFloat>(blocks);
  return 2.0 * products_in_a_word * tile_rows * 32 * 32 * static_cast<double>(blocks);
}
#endif

}  // namespace packmul::PACKMUL_ISA
