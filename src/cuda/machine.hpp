#pragma once

// What the decoders in tiles/steps need of a machine, in a GPU's quickest instructions.
// tiles/steps/plain_machine.hpp says what each does.

#include <bit>

#include "cuda/hardware.hpp"
#include "tiles/steps/tables.hpp"

namespace packmul::cuda {

struct Machine {
  template <class T>
  PACKMUL_DEVICE static T load(const std::uint8_t* from) {
    return cuda::load<T>(from);
  }

  PACKMUL_DEVICE static float half(std::uint32_t bits) { return widen_half(bits); }

  PACKMUL_DEVICE static std::uint32_t byte_of(std::uint32_t quad, unsigned byte) {
    return permute_bytes(quad, 0, 0x4440 + byte);
  }

  /// Conversions from integers are slow. A byte in the lowest bits of 2^23 is added to that.
  PACKMUL_DEVICE static float level(std::uint32_t quad, unsigned byte, int zero) {
    constexpr std::uint32_t two_to_23 = 0x4B000000;
    return std::bit_cast<float>(permute_bytes(quad, two_to_23, 0x7440 + byte)) -
           std::bit_cast<float>(two_to_23 + zero);
  }

  PACKMUL_DEVICE static void levels(const steps::Eight& codes, int zero, float* values) {
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) values[i] = level(codes.quads[i / 4], i % 4, zero);
  }

  PACKMUL_DEVICE static float multiply_add(float a, float b, float c) {
    return cuda::multiply_add(a, b, c);
  }

  template <steps::NibbleTable Table>
  PACKMUL_DEVICE static steps::Eight look_up(std::uint32_t nibbles) {
    constexpr steps::NibbleTable table = Table;
    const std::uint32_t picks = table.size == 8 ? nibbles : nibbles & 0x77777777U;
    const std::uint32_t halves = (nibbles >> 1 & 0x44444444U) | 0x32103210U;
    std::uint32_t found[2];
    PACKMUL_UNROLLED
    for (int i = 0; i < 2; ++i) {
      found[i] = permute_bytes(table.words[0], table.words[1], picks >> (16 * i));
      if constexpr (table.size > 8) {
        const std::uint32_t upper =
            permute_bytes(table.words[2], table.words[3], picks >> (16 * i));
        found[i] = permute_bytes(found[i], upper, halves >> (16 * i));
      }
    }
    return {{permute_bytes(found[0], found[1], 0x6420), permute_bytes(found[0], found[1], 0x7531)}};
  }

  /// Goes by way of float16, two bytes at a time.
  template <SmallFloat Type>
  PACKMUL_DEVICE static float small_float(std::uint32_t codes, int byte) {
    constexpr SmallFloat type = Type;
    // With its sign moved up, a 6-bit float is an 8-bit one with another bias.
    if constexpr (type.bits == 6) codes += 3 * (codes & 0x20 * each_byte);
    const bool is_converted = type.mantissa_bits == 3 && has_e4m3_conversion();
    std::uint32_t halves = 0;
    if (is_converted) {
      halves = widen_e4m3_pair(codes >> (byte / 2 * 16));
    } else if constexpr (type.mantissa_bits == 3) {
      // A copy of the sign lands in the exponent's top bit, which E4M3 lacks.
      halves = permute_bytes(codes, 0, byte < 2 ? 0x9180 : 0xB3A2) << 7 & 0xBF80BF80U;
    } else {
      halves = permute_bytes(codes, 0, byte < 2 ? 0x1404 : 0x3424);
    }
    const int unit = 1 << ((is_converted ? 7 : 15) - type.bias);
    const float value = widen_half(halves >> (byte % 2 * 16));
    return unit == 1 ? value : value * unit;
  }
};

/// For values that are then rounded to bfloat16. They may be off by 2^-17 of their scale.
struct RoundingMachine : Machine {
  /// A code below 128 in the top bits of 128's mantissa is added to that. The offset takes it away.
  PACKMUL_DEVICE static void small_values(const steps::Eight& codes, const steps::GroupScale& group,
                                          float* values) {
    constexpr std::uint32_t two_to_7 = 0x43000000;
    const float offset =
        multiply_add(static_cast<float>(-128 - group.zero), group.scale, group.offset);
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t raised =
          permute_bytes(codes.quads[i / 4], two_to_7, 0x7044 + i % 4 * 256);
      values[i] = multiply_add(std::bit_cast<float>(raised), group.scale, offset);
    }
  }
};

}  // namespace packmul::cuda
