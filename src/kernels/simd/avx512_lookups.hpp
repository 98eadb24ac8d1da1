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

}  // namespace packmul::PACKMUL_ISA
