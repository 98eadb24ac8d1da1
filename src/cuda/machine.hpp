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

  template <class Column, int Count>
  PACKMUL_DEVICE static void load_columns(Column (&columns)[Count], const std::uint8_t* from,
                                          unsigned lane) {
    PACKMUL_UNROLLED
    for (int i = 0; i < Count; ++i) columns[i] = load<Column>(from + i * tile_rows + lane);
  }

  PACKMUL_DEVICE static float half(std::uint32_t bits) { return widen_half(bits); }

  // Conversions from integers are slow. A small one in the low bits of 2^23 is added to that.

  PACKMUL_DEVICE static float minus(std::uint32_t number, int zero) {
    return std::bit_cast<float>(number | two_to_23) - (0x1p23F + static_cast<float>(zero));
  }

  PACKMUL_DEVICE static void levels(const steps::Eight& codes, int zero, float* values) {
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t raised = permute_bytes(codes.quads[i / 4], two_to_23, 0x7440 + i % 4);
      values[i] = std::bit_cast<float>(raised) - std::bit_cast<float>(two_to_23 + zero);
    }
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
    constexpr std::uint32_t both = 0x00010001;
    constexpr int shift = 10 - type.mantissa_bits;
    constexpr std::uint32_t magnitudes = ((1U << (type.bits - 1)) - 1) * both;
    const std::uint32_t pair = codes >> (byte % 2 * 8);
    std::uint32_t halves =
        (pair & magnitudes) << shift | (pair << (16 - type.bits) & 0x8000 * both);
    // E4M3's NaN carries into the exponent's top bit.
    if constexpr (type.bits == 8 && type.mantissa_bits == 3)
      halves |= ((halves & 0x7FFF * both) + (both << shift)) & 0x4000 * both;
    const float value = widen_half(halves >> (byte / 2 * 16));
    return type.bias == 15 ? value : value * (1 << (15 - type.bias));
  }

 private:
  static constexpr std::uint32_t two_to_23 = 0x4B000000;
};

}  // namespace packmul::cuda
