#pragma once

// Lookups in registers, which only AVX-512 has enough of.

#include "kernels/simd/line.hpp"

namespace packmul::PACKMUL_ISA {

/// Words beyond `count` are zero, and need not exist.
PACKMUL_INLINE U32 read_words(const std::uint8_t* from, int count) {
  return as<U32>(_mm512_maskz_loadu_epi32((1U << smaller(larger(count, 0), lanes)) - 1, from));
}

/// From the 32 words of `a` and `b`.
PACKMUL_INLINE U32 pick_words(U32 a, U32 b, U32 places) {
  return as<U32>(_mm512_permutex2var_epi32(raw(a), raw(places), raw(b)));
}

/// Only the low byte of an index counts.
PACKMUL_INLINE U32 look_up_words(const U32 (&table)[16], U32 indices) {
  const auto has = [=](int bit) PACKMUL_INLINE_LAMBDA {
    return _mm512_test_epi32_mask(raw(indices), _mm512_set1_epi32(bit));
  };
  const __mmask16 is_high = has(32);
  const __mmask16 is_low = _mm512_testn_epi32_mask(raw(indices), _mm512_set1_epi32(32));
  // A lane that the first permutation skips keeps its index for the second.
  const auto quarter = [&](const U32* four) PACKMUL_INLINE_LAMBDA {
    const __m512i half =
        _mm512_mask2_permutex2var_epi32(raw(four[0]), raw(indices), is_low, raw(four[1]));
    return _mm512_mask2_permutex2var_epi32(raw(four[2]), half, is_high, raw(four[3]));
  };
  return as<U32>(_mm512_mask_blend_epi32(
      has(128), _mm512_mask_blend_epi32(has(64), quarter(table), quarter(table + 4)),
      _mm512_mask_blend_epi32(has(64), quarter(table + 8), quarter(table + 12))));
}

PACKMUL_INLINE __mmask64 equal_bytes(U32 a, U32 b) {
  return _mm512_cmpeq_epi8_mask(raw(a), raw(b));
}

/// The bits of `a` where `of_a` has ones, and else those of `b`.
PACKMUL_INLINE U32 merge_bits(std::uint32_t of_a, U32 a, U32 b) {
  return as<U32>(_mm512_ternarylogic_epi32(raw(a), raw(b), raw(splat(of_a)), 0xE4));
}

// The rest needs VBMI. It is in assembly so that the compiler uses VBMI nowhere else.

/// The low 6 bits of an index count.
PACKMUL_INLINE U32 look_up_bytes(U32 table, U32 indices) {
  U32 found;
  __asm__("vpermb %2, %1, %0" : "=v"(found) : "v"(indices), "v"(table));
  return found;
}

/// The low 7 bits of an index count. Indices that are not chosen stay.
PACKMUL_INLINE U32 look_up_some_bytes(const U32 (&table)[2], U32 indices, __mmask64 chosen) {
  __asm__("vpermi2b %2, %1, %0%{%3%}" : "+v"(indices) : "v"(table[0]), "v"(table[1]), "Yk"(chosen));
  return indices;
}

/// Each byte of `firsts` is the bit of a word at which that byte of the result starts.
PACKMUL_INLINE U32 pick_bit_fields(U32 words, std::uint32_t firsts) {
  U32 in_pairs{};
  PACKMUL_UNROLL
  for (int i = 0; i < lanes; ++i) in_pairs[i] = firsts + i % 2 * 32 * each_byte;
  U32 fields;
  __asm__("vpmultishiftqb %2, %1, %0" : "=v"(fields) : "v"(in_pairs), "v"(words));
  return fields;
}

}  // namespace packmul::PACKMUL_ISA
