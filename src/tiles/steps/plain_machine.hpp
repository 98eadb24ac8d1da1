#pragma once

// What decoders need of a machine, in plain C++. cuda/machine.hpp has the same for a GPU.

#include <array>
#include <cstring>

#include "formats/elements.hpp"
#include "formats/half.hpp"
#include "tiles/steps/tables.hpp"

namespace packmul::steps {

struct PlainMachine {
  template <class T>
  static T load(const std::uint8_t* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
  }

  static float half(std::uint32_t bits) { return half_to_float(static_cast<std::uint16_t>(bits)); }

  static std::uint32_t byte_of(std::uint32_t quad, unsigned byte) {
    return quad >> (8 * byte) & 0xFFU;
  }

  /// One byte less `zero`.
  static float level(std::uint32_t quad, unsigned byte, int zero) {
    return static_cast<float>(static_cast<int>(byte_of(quad, byte)) - zero);
  }

  /// Each code less `zero`.
  static void levels(const Eight& codes, int zero, float* values) {
    // Compilers would take the bytes one by one.
    using Longs [[gnu::vector_size(16)]] = std::uint64_t;
    using Ints [[gnu::vector_size(16)]] = int;
    using Floats [[gnu::vector_size(16)]] = float;
    using Shorts [[gnu::vector_size(16)]] = std::uint16_t;
    using Bytes [[gnu::vector_size(16)]] = std::uint8_t;
    const auto bytes = __builtin_bit_cast(Bytes, (Longs{std::bit_cast<std::uint64_t>(codes), 0}));
    const auto shorts =
        __builtin_bit_cast(Shorts, __builtin_shufflevector(bytes, Bytes{}, 0, 16, 1, 17, 2, 18, 3,
                                                           19, 4, 20, 5, 21, 6, 22, 7, 23));
    for (const Shorts half :
         {__builtin_shufflevector(shorts, Shorts{}, 0, 8, 1, 9, 2, 10, 3, 11),
          __builtin_shufflevector(shorts, Shorts{}, 4, 12, 5, 13, 6, 14, 7, 15)}) {
      const auto four = __builtin_convertvector(__builtin_bit_cast(Ints, half) - zero, Floats);
      std::memcpy(values, &four, sizeof four);
      values += 4;
    }
  }

  /// Fused or not.
  static float multiply_add(float a, float b, float c) { return a * b + c; }

  /// The low nibbles give the first quad, and the high ones the second.
  template <NibbleTable Table>
  static Eight look_up(std::uint32_t nibbles) {
    static constexpr auto pairs = [] {
      const auto codes = std::bit_cast<std::array<std::uint8_t, 16>>(Table.words);
      std::array<std::uint64_t, 256> both{};
      for (int i = 0; i < 256; ++i) both[i] = codes[i % 16] | std::uint64_t{codes[i / 16]} << 32;
      return both;
    }();
    std::uint64_t found = 0;
    for (int shift = 0; shift < 32; shift += 8) found |= pairs[nibbles >> shift & 0xFFU] << shift;
    return std::bit_cast<Eight>(found);
  }

  /// The value of one byte of `codes`, which is finite.
  template <SmallFloat Type>
  static float small_float(std::uint32_t codes, int byte) {
    static constexpr auto values = [] {
      std::array<float, 256> all{};
      for (int code = 0; code < 256; ++code) all[code] = small_float_value(Type, code);
      return all;
    }();
    return values[byte_of(codes, byte)];
  }
};

}  // namespace packmul::steps
