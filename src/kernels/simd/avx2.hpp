#pragma once

// The vector layer for AVX2, with or without AVX-VNNI.

#include <immintrin.h>

#include "kernels/simd/types.hpp"

#define PACKMUL_HAS_INT8 1
#define PACKMUL_HAS_BF16 0
#define PACKMUL_HAS_AMX 0
#define PACKMUL_HAS_VBMI 0

namespace packmul::PACKMUL_ISA {

#ifdef __AVXVNNI__
inline constexpr bool has_vnni = true;
#else
inline constexpr bool has_vnni = false;
#endif

/// Few rows read so many tiles side by side, and prefetch so many bytes ahead in each. On Zen 3
/// that only hinders the hardware.
inline constexpr int stream_tiles = 4;
inline constexpr int stream_prefetch = 0;
inline constexpr int direct_int8_rows = 4;
inline constexpr int direct_float_rows = 4;
inline constexpr RegisterTile rounded_tile{.rows = 6, .tiles = 1};
inline constexpr RegisterTile float_tile{.rows = 6, .tiles = 1};

PACKMUL_INLINE __m256i raw(U32 words) { return as<__m256i>(words); }

/// Makes the compiler finish this value here. Left alone, it reorders long sums and spills them.
template <class Vector>
PACKMUL_INLINE void pin(Vector& value) {
  __asm__ volatile("" : "+x"(value));
}

/// As a float, which AMD's processors broadcast in the load unit, sparing a vector port.
PACKMUL_INLINE U32 broadcast_word(const void* from) {
  return as<U32>(_mm256_broadcast_ss(static_cast<const float*>(from)));
}

PACKMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }

PACKMUL_INLINE F32 widen_halves(HalfU16 halves) { return _mm256_cvtph_ps(as<__m128i>(halves)); }

PACKMUL_INLINE U32 read_bytes(const std::uint8_t* from) {
  return as<U32>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

PACKMUL_INLINE U32 read_signed_bytes(const std::uint8_t* from) {
  return as<U32>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

PACKMUL_INLINE U32 read_shorts(const std::uint8_t* from) {
  return as<U32>(_mm256_cvtepu16_epi32(read<__m128i>(from)));
}

/// With their signs extended.
PACKMUL_INLINE HalfU16 read_bytes_as_shorts(const std::uint8_t* from) {
  return as<HalfU16>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}

/// The low nibble of each word picks one of 16 floats.
PACKMUL_INLINE F32 look_up_floats(const float* table, U32 indices) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(read<F32>(table), raw(indices)),
                          _mm256_permutevar8x32_ps(read<F32>(table + 8), raw(indices)),
                          as<F32>(indices << 28));
}

PACKMUL_INLINE U32 join(const FourU32 (&fours)[2]) {
  return as<U32>(_mm256_set_m128i(as<__m128i>(fours[1]), as<__m128i>(fours[0])));
}

/// In each 16 bytes, the first or the last eight of both, as the halves of eight uint16.
template <bool Last>
PACKMUL_INLINE U32 pair_bytes(U32 low, U32 high) {
  return as<U32>(Last ? _mm256_unpackhi_epi8(raw(low), raw(high))
                      : _mm256_unpacklo_epi8(raw(low), raw(high)));
}

/// The low byte of each word.
PACKMUL_INLINE void write_bytes(std::uint8_t* to, U32 words) {
  const __m256i fours = _mm256_shuffle_epi8(raw(words), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(
      to, _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

PACKMUL_INLINE void write_halves(std::uint8_t* to, F32 values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

/// The low nibble of each byte picks one of the 16 bytes around it in `table`; 0x80 and above pick
/// zero.
PACKMUL_INLINE U32 look_up(U32 table, U32 indices) {
  return as<U32>(_mm256_shuffle_epi8(raw(table), raw(indices)));
}

/// For each int16, the sum of two products of unsigned and signed bytes. It saturates.
PACKMUL_INLINE U32 dot_byte_pairs(U32 unsigned_bytes, U32 signed_bytes) {
  return as<U32>(_mm256_maddubs_epi16(raw(unsigned_bytes), raw(signed_bytes)));
}

/// For each int32, the sum of two products of int16.
PACKMUL_INLINE U32 dot_shorts(U32 a, U32 b) { return as<U32>(_mm256_madd_epi16(raw(a), raw(b))); }

PACKMUL_INLINE U32 add_dot_shorts(U32 sums, U32 a, U32 b) {
#ifdef __AVXVNNI__
  return as<U32>(_mm256_dpwssd_avx_epi32(raw(sums), raw(a), raw(b)));
#else
  return sums + dot_shorts(a, b);
#endif
}

/// Adds to each int32 four products of unsigned and signed bytes. Without VNNI, pairs saturate.
PACKMUL_INLINE U32 add_dot_bytes(U32 sums, U32 unsigned_bytes, U32 signed_bytes) {
#ifdef __AVXVNNI__
  return as<U32>(_mm256_dpbusd_avx_epi32(raw(sums), raw(unsigned_bytes), raw(signed_bytes)));
#else
  return sums + dot_shorts(dot_byte_pairs(unsigned_bytes, signed_bytes), U32{} + 0x10001U);
#endif
}

/// The same, with the same `four` signed bytes for each lane.
PACKMUL_INLINE U32 add_dot_four(U32 sums, U32 unsigned_bytes, const std::int8_t* four) {
  return add_dot_bytes(sums, unsigned_bytes, broadcast_word(four));
}

PACKMUL_INLINE U32 byte_magnitudes(U32 bytes) { return as<U32>(_mm256_abs_epi8(raw(bytes))); }

PACKMUL_INLINE U32 round_to_int(F32 values) { return as<U32>(_mm256_cvtps_epi32(values)); }

/// Four vectors of small int32 as one of int8, in order.
PACKMUL_INLINE U32 narrow_to_bytes(U32 a, U32 b, U32 c, U32 d) {
  const __m256i mixed =
      _mm256_packs_epi16(_mm256_packs_epi32(raw(a), raw(b)), _mm256_packs_epi32(raw(c), raw(d)));
  return as<U32>(_mm256_permutevar8x32_epi32(mixed, raw(U32{0, 4, 1, 5, 2, 6, 3, 7})));
}

PACKMUL_INLINE F32 swap_neighbours(F32 values) { return _mm256_permute_ps(values, 0xB1); }

/// A bit for each lane.
PACKMUL_INLINE unsigned lanes_greater(F32 a, F32 b) { return _mm256_movemask_ps(as<F32>(a > b)); }

}  // namespace packmul::PACKMUL_ISA

#include "kernels/simd/shuffles.hpp"
