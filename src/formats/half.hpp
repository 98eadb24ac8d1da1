#pragma once

// Conversions of 16-bit floats in plain C++. All round to nearest, ties to even.

#include <bit>
#include <cstdint>

namespace packmul {

inline float half_to_float(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7FFFU;
  const std::uint32_t rebias = magnitude >= 0x7C00 ? 224U << 23 : 112U << 23;
  const std::uint32_t normal = (magnitude << 13) + rebias;
  const auto subnormal =
      std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
  const std::uint32_t is_subnormal = 0U - static_cast<std::uint32_t>(magnitude < 0x400);
  return std::bit_cast<float>(sign | (subnormal & is_subnormal) | (normal & ~is_subnormal));
}

inline std::uint16_t float_to_half(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7FFFFFFFU;
  std::uint32_t half = 0;
  if (magnitude >= 143U << 23) {
    half = magnitude > 0x7F800000U ? 0x7E00 : 0x7C00;
  } else if (magnitude < 113U << 23) {
    // Next to 0.5 a float's last place is 2^-24, a subnormal half's step, so the sum rounds for us.
    half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  } else {
    half = (magnitude - (112U << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(((bits >> 16) & 0x8000) | half);
}

inline float bfloat_to_float(std::uint16_t bfloat) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(bfloat) << 16);
}

inline std::uint16_t float_to_bfloat(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return static_cast<std::uint16_t>(
      (is_nan ? bits | 0x400000U : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

}  // namespace packmul
