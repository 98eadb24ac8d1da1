#pragma once

// The vector layer for AVX-512 with VNNI. simd/avx2.hpp says what each operation does.

// GCC 12 takes the placeholder operands inside its own intrinsics for uninitialized variables.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "kernels/simd/types.hpp"

#define PACKMUL_HAS_INT8 1
#define PACKMUL_HAS_BF16 1
#define PACKMUL_HAS_AMX 1
#define PACKMUL_HAS_VBMI 1

namespace packmul::PACKMUL_ISA {

inline constexpr bool has_vnni = true;

inline constexpr int stream_tiles = 1;
inline constexpr int stream_prefetch = 6144;
inline constexpr int direct_int8_rows = 8;
inline constexpr int direct_float_rows = 4;
inline constexpr RegisterTile rounded_tile{.rows = 6, .tiles = 4};
inline constexpr RegisterTile float_tile{.rows = 12, .tiles = 2};

PACKMUL_INLINE __m512i raw(U32 words) { return as<__m512i>(words); }

template <class Vector>
PACKMUL_INLINE void pin(Vector& value) {
  __asm__ volatile("" : "+v"(value));
}

PACKMUL_INLINE U32 broadcast_word(const void* from) {
  return as<U32>(_mm512_set1_ps(read<float>(from)));
}

PACKMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }

PACKMUL_INLINE F32 widen_halves(HalfU16 halves) { return _mm512_cvtph_ps(as<__m256i>(halves)); }

PACKMUL_INLINE U32 read_bytes(const std::uint8_t* from) {
  return as<U32>(_mm512_cvtepu8_epi32(read<__m128i>(from)));
}

PACKMUL_INLINE U32 read_signed_bytes(const std::uint8_t* from) {
  return as<U32>(_mm512_cvtepi8_epi32(read<__m128i>(from)));
}

PACKMUL_INLINE U32 read_shorts(const std::uint8_t* from) {
  return as<U32>(_mm512_cvtepu16_epi32(read<__m256i>(from)));
}

PACKMUL_INLINE HalfU16 read_bytes_as_shorts(const std::uint8_t* from) {
  return as<HalfU16>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
}

PACKMUL_INLINE F32 look_up_floats(const float* table, U32 indices) {
  return _mm512_permutexvar_ps(raw(indices), read<F32>(table));
}

PACKMUL_INLINE U32 join(const FourU32 (&fours)[4]) {
  const __m256i low = _mm256_set_m128i(as<__m128i>(fours[1]), as<__m128i>(fours[0]));
  const __m256i high = _mm256_set_m128i(as<__m128i>(fours[3]), as<__m128i>(fours[2]));
  return as<U32>(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

template <bool Last>
PACKMUL_INLINE U32 pair_bytes(U32 low, U32 high) {
  return as<U32>(Last ? _mm512_unpackhi_epi8(raw(low), raw(high))
                      : _mm512_unpacklo_epi8(raw(low), raw(high)));
}

PACKMUL_INLINE void write_bytes(std::uint8_t* to, U32 words) {
  write(to, _mm512_maskz_cvtepi32_epi8(0xFFFF, raw(words)));
}

PACKMUL_INLINE void write_halves(std::uint8_t* to, F32 values) {
  write(to, _mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

PACKMUL_INLINE U32 look_up(U32 table, U32 indices) {
  return as<U32>(_mm512_shuffle_epi8(raw(table), raw(indices)));
}

PACKMUL_INLINE U32 dot_byte_pairs(U32 unsigned_bytes, U32 signed_bytes) {
  return as<U32>(_mm512_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
}

PACKMUL_INLINE U32 dot_shorts(U32 a, U32 b) { return as<U32>(_mm512_madd_epi16(raw(a), raw(b))); }

/// In assembly, because GCC copies the sums to another register and back around the intrinsic.
PACKMUL_INLINE U32 add_dot_bytes(U32 sums, U32 unsigned_bytes, U32 signed_bytes) {
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "v"(signed_bytes));
  return sums;
}

PACKMUL_INLINE U32 add_dot_shorts(U32 sums, U32 a, U32 b) {
  __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

PACKMUL_INLINE U32 add_dot_four(U32 sums, U32 unsigned_bytes, const std::int8_t* four) {
  const auto& operand = *reinterpret_cast<const std::int8_t(*)[4]>(four);
  __asm__("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(unsigned_bytes), "m"(operand));
  return sums;
}

PACKMUL_INLINE U32 byte_magnitudes(U32 bytes) { return as<U32>(_mm512_abs_epi8(raw(bytes))); }

PACKMUL_INLINE U32 round_to_int(F32 values) { return as<U32>(_mm512_cvtps_epi32(values)); }

PACKMUL_INLINE U32 narrow_to_bytes(U32 a, U32 b, U32 c, U32 d) {
  const __m512i mixed =
      _mm512_packs_epi16(_mm512_packs_epi32(raw(a), raw(b)), _mm512_packs_epi32(raw(c), raw(d)));
  const U32 order{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return as<U32>(_mm512_permutexvar_epi32(raw(order), mixed));
}

PACKMUL_INLINE F32 swap_neighbours(F32 values) { return _mm512_permute_ps(values, 0xB1); }

PACKMUL_INLINE unsigned lanes_greater(F32 a, F32 b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }

// The two BF16 instructions are in assembly so that the compiler uses them nowhere else, and one
// build serves processors with and without them.

/// Adds to each float two products of bfloat16.
PACKMUL_INLINE F32 add_dot_bfloats(F32 a, F32 b, F32 sums) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

/// Rounds both to bfloat16 and puts one after the other.
PACKMUL_INLINE U32 narrow_to_bfloats(F32 first, F32 second) {
  U32 both;
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

/// The same, but side by side in each lane.
PACKMUL_INLINE F32 pair_bfloats(F32 first, F32 second) {
  const __m512i one_after_other = raw(narrow_to_bfloats(first, second));
  const U32 lane{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return as<F32>(_mm512_permutexvar_epi16(raw(lane | (lane + 16U) << 16), one_after_other));
}

}  // namespace packmul::PACKMUL_ISA

#include "kernels/simd/shuffles.hpp"
