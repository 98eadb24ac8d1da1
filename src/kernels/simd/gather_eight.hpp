#pragma once

// Look-ups in a table in memory, for the x86 layers. A broadcast from memory needs no vector port
// and a blend takes any, which beats the gather instruction on AMD's processors and on patched
// Intel ones.

#include "kernels/simd/types.hpp"

namespace packmul::PACKMUL_ISA {

template <class Index>
PACKMUL_INLINE __m256 gather_eight(const std::uint32_t* table, const std::uint8_t* indices) {
  const auto entry = [=](int lane) PACKMUL_INLINE_LAMBDA {
    return _mm256_broadcast_ss(
        reinterpret_cast<const float*>(table + read<Index>(indices + 4 * lane)));
  };
  const __m256 low = _mm256_blend_ps(_mm256_blend_ps(entry(0), entry(1), 0x02),
                                     _mm256_blend_ps(entry(2), entry(3), 0x08), 0x0C);
  const __m256 high = _mm256_blend_ps(_mm256_blend_ps(entry(4), entry(5), 0x20),
                                      _mm256_blend_ps(entry(6), entry(7), 0x80), 0xC0);
  return _mm256_blend_ps(low, high, 0xF0);
}

}  // namespace packmul::PACKMUL_ISA
