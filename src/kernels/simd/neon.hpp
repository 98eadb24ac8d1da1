#pragma once

// The vector layer for NEON, with or without the dot-product instructions. simd/avx2.hpp and
// simd/basics.hpp say what each operation does.

#include <arm_neon.h>

#include "kernels/simd/types.hpp"

#define PACKMUL_HAS_INT8 1
#define PACKMUL_HAS_BF16 0
#define PACKMUL_HAS_AMX 0
#define PACKMUL_HAS_VBMI 0

namespace packmul::PACKMUL_ISA {

/// As with VNNI, four products of bytes go straight into an int32, and never saturate.
inline constexpr bool has_vnni = true;
/// Both factors are signed.
inline constexpr int byte_bias = 0;

inline constexpr int vector_registers = 32;
inline constexpr int stream_tiles = 4;
inline constexpr int stream_prefetch = 0;
inline constexpr int direct_int8_rows = PACKMUL_HAS_SDOT ? 4 : 3;
inline constexpr int direct_float_rows = 4;
/// Without `sdot`, weights take twice the registers, and products need some too.
inline constexpr RegisterTile rounded_tile{.rows = PACKMUL_HAS_SDOT ? 6 : 4, .tiles = 1};
inline constexpr RegisterTile float_tile{.rows = 6, .tiles = 1};

template <class Vector>
PACKMUL_INLINE void pin(Vector& value) {
  __asm__ volatile("" : "+w"(value));
}

PACKMUL_INLINE U32 broadcast_word(const void* from) { return U32{} + read<std::uint32_t>(from); }

PACKMUL_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }

// NEON multiplies by one lane of a register, so a shared word needs a plain load and no broadcast.
// Those instructions are in assembly, since GCC broadcasts a word that it needs more than once.

template <class Vector>
PACKMUL_INLINE float shared_word(const void* from) {
  return read<float>(from);
}

PACKMUL_INLINE float shared_float(float value) { return value; }

PACKMUL_INLINE F32 multiply_add_shared(F32 a, float b, F32 c) {
  __asm__("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

PACKMUL_INLINE F32 widen_halves(HalfU16 halves) { return vcvt_f32_f16(as<float16x4_t>(halves)); }

PACKMUL_INLINE void widen_eight_halves(U16 halves, F32* floats) {
  floats[0] = vcvt_f32_f16(vget_low_f16(as<float16x8_t>(halves)));
  floats[1] = vcvt_high_f32_f16(as<float16x8_t>(halves));
}

/// In the first four of eight.
PACKMUL_INLINE int8x8_t read_four_bytes(const std::uint8_t* from) {
  int8x8_t bytes;
  __asm__("ldr %s0, %1" : "=w"(bytes) : "m"(*reinterpret_cast<const std::uint8_t(*)[4]>(from)));
  return bytes;
}

PACKMUL_INLINE U32 read_bytes(const std::uint8_t* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(as<uint8x8_t>(read_four_bytes(from)))));
}

PACKMUL_INLINE HalfU16 read_bytes_as_shorts(const std::uint8_t* from) {
  return as<HalfU16>(vget_low_s16(vmovl_s8(read_four_bytes(from))));
}

PACKMUL_INLINE U16 read_eight_bytes_as_shorts(const std::uint8_t* from) {
  return as<U16>(vmovl_s8(read<int8x8_t>(from)));
}

PACKMUL_INLINE U32 read_signed_bytes(const std::uint8_t* from) {
  return as<U32>(vmovl_s16(as<int16x4_t>(read_bytes_as_shorts(from))));
}

PACKMUL_INLINE U32 read_shorts(const std::uint8_t* from) { return vmovl_u16(read<HalfU16>(from)); }

PACKMUL_INLINE F32 look_up_floats(const float* table, U32 indices) {
  const uint8x16x4_t bytes{
      {read<U8>(table), read<U8>(table + 4), read<U8>(table + 8), read<U8>(table + 12)}};
  const U32 places = vmlaq_n_u32(U32{} + 0x03020100U, indices & 15U, 0x04040404U);
  return as<F32>(vqtbl4q_u8(bytes, as<U8>(places)));
}

/// The same for byte `index` of each word, all of whose bytes are below 16. It looks up each byte
/// of the floats in a table of its own, and the four indices share most of the work.
PACKMUL_INLINE F32 look_up_floats_of_byte(const float* table, U32 words, int index) {
  const auto eight = [=](int first, int half) PACKMUL_INLINE_LAMBDA {
    const auto a = read<U16>(table + first);
    const auto b = read<U16>(table + first + 4);
    return as<U8>(half == 0 ? vuzp1q_u16(a, b) : vuzp2q_u16(a, b));
  };
  const auto shorts = [=](int half) PACKMUL_INLINE_LAMBDA {
    const U8 low = vqtbl1q_u8(vuzp1q_u8(eight(0, half), eight(8, half)), as<U8>(words));
    const U8 high = vqtbl1q_u8(vuzp2q_u8(eight(0, half), eight(8, half)), as<U8>(words));
    return as<U16>(index % 2 == 0 ? vtrn1q_u8(low, high) : vtrn2q_u8(low, high));
  };
  return as<F32>(index < 2 ? vtrn1q_u16(shorts(0), shorts(1)) : vtrn2q_u16(shorts(0), shorts(1)));
}

PACKMUL_INLINE U32 join(const FourU32 (&fours)[1]) { return fours[0]; }

template <bool Last>
PACKMUL_INLINE U32 pair_bytes(U32 low, U32 high) {
  return as<U32>(Last ? vzip2q_u8(as<U8>(low), as<U8>(high))
                      : vzip1q_u8(as<U8>(low), as<U8>(high)));
}

PACKMUL_INLINE void write_bytes(std::uint8_t* to, U32 words) {
  const U8 shorts = vuzp1q_u8(as<U8>(words), as<U8>(words));
  write(to, as<U32>(vuzp1q_u8(shorts, shorts))[0]);
}

PACKMUL_INLINE void write_halves(std::uint8_t* to, F32 values) { write(to, vcvt_f16_f32(values)); }

/// Here all indices above 15 pick zero.
PACKMUL_INLINE U32 look_up(U32 table, U32 indices) {
  return as<U32>(vqtbl1q_u8(as<U8>(table), as<U8>(indices)));
}

/// Shifting bytes, and not words, spares the mask for their top bits.
PACKMUL_INLINE U32 bits_of_bytes(U32 words, int shift, int mask) {
  const U8 shifted = as<U8>(words) >> static_cast<std::uint8_t>(shift);
  return as<U32>(mask == 0xFF >> shift ? shifted : shifted & static_cast<std::uint8_t>(mask));
}

PACKMUL_INLINE U32 nibble_indices(U32 words, int nibble) {
  return bits_of_bytes(words, 4 * nibble, 15);
}

PACKMUL_INLINE U32 high_bytes(U32 even, U32 odd) {
  return as<U32>(vtrn2q_u8(as<U8>(even), as<U8>(odd)));
}

/// It wraps, and is quick only for a constant `signed_bytes`.
PACKMUL_INLINE U32 dot_byte_pairs(U32 unsigned_bytes, U32 signed_bytes) {
  const auto even = as<U16>(as<int16x8_t>(as<U16>(signed_bytes) << 8) >> 8);
  const auto odd = as<U16>(as<int16x8_t>(signed_bytes) >> 8);
  return as<U32>((as<U16>(unsigned_bytes) & 0xFF) * even + (as<U16>(unsigned_bytes) >> 8) * odd);
}

PACKMUL_INLINE U32 dot_shorts(U32 a, U32 b) {
  const auto first = as<int16x8_t>(a);
  const auto second = as<int16x8_t>(b);
  return as<U32>(vpaddq_s32(vmull_s16(vget_low_s16(first), vget_low_s16(second)),
                            vmull_high_s16(first, second)));
}

PACKMUL_INLINE U32 add_dot_shorts(U32 sums, U32 a, U32 b) { return sums + dot_shorts(a, b); }

/// Two bytes of each word as uint16: first all of the one, then all of the other.
PACKMUL_INLINE U32 shorts_apart(U32 words, int low, int high) {
  constexpr std::uint16_t zero = 0x8000;
  const U16 starts = U16{0, 4, 8, 12, 0, 4, 8, 12} + zero;
  const auto first = static_cast<std::uint16_t>(low);
  const auto last = static_cast<std::uint16_t>(high);
  return look_up(words, as<U32>(starts + U16{first, first, first, first, last, last, last, last}));
}

/// As `add_dot_shorts`, for int16 that lie apart and one `pair` for all, in half the instructions.
PACKMUL_INLINE U32 add_dot_apart(U32 sums, U32 apart, const std::uint32_t* pair) {
  const auto factors = as<int16x4_t>(read_four_bytes(reinterpret_cast<const std::uint8_t*>(pair)));
  const auto shorts = as<int16x8_t>(apart);
  const int32x4_t half = vmlal_lane_s16(as<int32x4_t>(sums), vget_low_s16(shorts), factors, 0);
  return as<U32>(vmlal_high_lane_s16(half, shorts, factors, 1));
}

#if PACKMUL_HAS_SDOT
PACKMUL_INLINE U32 add_dot_bytes(U32 sums, U32 a, U32 b) {
  __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

PACKMUL_INLINE U32 add_dot_shared(U32 sums, U32 bytes, float four) {
  __asm__("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sums) : "w"(bytes), "w"(four));
  return sums;
}
#else
/// Multiplies two bytes of each word, which lie side by side. No sum is made in int16, where two
/// products of -128 would not fit.
PACKMUL_INLINE U32 add_dot_halves(U32 sums, HalfU16 a, HalfU16 b) {
  const int16x8_t products = vmull_s8(as<int8x8_t>(a), as<int8x8_t>(b));
  __asm__("sadalp %0.4s, %1.8h" : "+w"(sums) : "w"(products));
  return sums;
}

/// The narrowing is shared by all products with the same factor.
PACKMUL_INLINE U32 add_dot_bytes(U32 sums, U32 a, U32 b) {
  sums = add_dot_halves(sums, vmovn_u32(a), vmovn_u32(b));
  return add_dot_halves(sums, vshrn_n_u32(a, 16), vshrn_n_u32(b, 16));
}

PACKMUL_INLINE U32 add_dot_shared(U32 sums, U32 bytes, float four) {
  HalfU16 first;
  HalfU16 last;
  __asm__("dup %0.4h, %1.h[0]" : "=w"(first) : "w"(four));
  __asm__("dup %0.4h, %1.h[1]" : "=w"(last) : "w"(four));
  sums = add_dot_halves(sums, vmovn_u32(bytes), first);
  return add_dot_halves(sums, vshrn_n_u32(bytes, 16), last);
}
#endif

PACKMUL_INLINE U32 add_dot_four(U32 sums, U32 bytes, const std::int8_t* four) {
  return add_dot_shared(sums, bytes, shared_word<U32>(four));
}

PACKMUL_INLINE U32 byte_magnitudes(U32 bytes) { return as<U32>(vabsq_s8(as<int8x16_t>(bytes))); }

PACKMUL_INLINE U32 round_to_int(F32 values) { return as<U32>(vcvtnq_s32_f32(values)); }

PACKMUL_INLINE U32 narrow_to_bytes(U32 a, U32 b, U32 c, U32 d) {
  return as<U32>(vuzp1q_u8(as<U8>(vuzp1q_u16(as<U16>(a), as<U16>(b))),
                           as<U8>(vuzp1q_u16(as<U16>(c), as<U16>(d)))));
}

PACKMUL_INLINE F32 swap_neighbours(F32 values) { return vrev64q_f32(values); }

PACKMUL_INLINE unsigned lanes_greater(F32 a, F32 b) {
  return vaddvq_u32(as<U32>(a > b) & U32{1, 2, 4, 8});
}

}  // namespace packmul::PACKMUL_ISA

#include "kernels/simd/shuffles.hpp"
