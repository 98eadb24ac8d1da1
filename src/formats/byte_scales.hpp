#pragma once

// Scales of one byte, in plain C++.

#include <bit>
#include <cstdint>

namespace packmul {

/// `2^(byte - 128)`: half of what an E8M0 byte stands for, which is finite for every byte.
constexpr float half_power_of_two(std::uint32_t byte) {
  return std::bit_cast<float>(byte < 2 ? 0x200000U << byte : (byte - 1) << 23);
}

inline constexpr int largest_float8_scale = 0x7E;

/// The E4M3 value of the low 7 bits, as ggml reads it: its NaN is zero.
constexpr float float8_scale(std::uint32_t byte) {
  const std::uint32_t bits = byte == 0x7F ? 0 : byte & 0x7F;
  return bits < 8 ? static_cast<float>(bits) * 0x1p-9F
                  : std::bit_cast<float>((bits << 20) + (120U << 23));
}

}  // namespace packmul
