#pragma once

// Between a CodebookBlock, its public bytes and its values.

#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "formats/codebooks.hpp"
#include "formats/half.hpp"
#include "formats/table.hpp"

namespace packmul {

/// The code of one value of an entry, without its flag.
template <CodebookLayout C>
constexpr int codebook_code(int index, int value) {
  constexpr const std::uint16_t* books[]{codebooks::iq1,   codebooks::iq2_xxs, codebooks::iq2_xs,
                                         codebooks::iq2_s, codebooks::iq3_xxs, codebooks::iq3_s};
  constexpr const std::uint16_t* entries = books[static_cast<int>(C.book)];
  constexpr int bits = C.entry_values == 8 ? 2 : 3;
  return entries[index] >> (bits * value) & ((1 << bits) - 1);
}

template <Member M>
auto* numbers_of(auto& block) {
  if constexpr (M == Member::Scale) return block.scale_nibbles.data();
  if constexpr (M == Member::Subs) return block.subs.data();
  if constexpr (M == Member::LowIndices) return block.low_indices.data();
  if constexpr (M == Member::HighIndices) return block.high_indices.data();
  if constexpr (M == Member::Flags) return block.flags.data();
}

/// Calls `visit(number, byte, bit, width)` for each number of the block.
template <std::size_t Index, class Visit>
void for_each_number(auto& block, Visit visit) {
  const auto visit_field = [&]<BitField F>() {
    auto* numbers = numbers_of<F.part>(block);
    // Evenly spaced places repeat after a whole number of bytes, and the loop over those
    // vectorizes.
    constexpr int period = F.run > 1 ? F.count : 8 / std::gcd(F.stride, 8);
#pragma GCC unroll 1
    for (int turn = 0; turn < F.count / period; ++turn) {
#pragma GCC unroll 32
      for (int i = 0; i < period; ++i) {
        const int bit = F.bit + i / F.run * F.stride + i % F.run * F.width;
        visit(numbers[turn * period + i], F.byte + turn * (period * F.stride / 8) + bit / 8,
              bit % 8, F.width);
      }
    }
  };
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    (visit_field.template operator()<format_specs[Index].bit_fields[I]>(), ...);
  }
  (std::make_index_sequence<format_specs[Index].bit_fields.size()>{});
}

template <std::size_t Index>
void read_block(const std::uint8_t* __restrict bytes, CodebookBlock& block) {
  for_each_number<Index>(block, [&](std::uint8_t& number, int byte, int bit, int width) {
    const int pair = bytes[byte] | (bit + width > 8 ? bytes[byte + 1] << 8 : 0);
    number = static_cast<std::uint8_t>(pair >> bit & ((1 << width) - 1));
  });
}

template <std::size_t Index>
void write_block(const CodebookBlock& block, std::uint8_t* __restrict bytes) {
  std::memset(bytes, 0, format_specs[Index].block_bytes);
  for_each_number<Index>(block, [&](std::uint8_t number, int byte, int bit, int width) {
    bytes[byte] |= static_cast<std::uint8_t>(number << bit);
    if (bit + width > 8) bytes[byte + 1] |= static_cast<std::uint8_t>(number >> (8 - bit));
  });
}

inline std::uint16_t scale_of(const CodebookBlock& block) {
  const auto& nibbles = block.scale_nibbles;
  return nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12;
}

constexpr unsigned with_parity(unsigned seven) { return seven | (std::popcount(seven) & 1) << 7; }

/// A bit for each value of one eight.
template <Layout L>
unsigned flags_of(const CodebookBlock& block, int eight) {
  constexpr Flags flags = L.codebook.flags;
  const unsigned stored = block.flags[flags == Flags::EachGroup ? eight * 8 / L.group : eight];
  if constexpr (flags == Flags::SevenOfEight) return with_parity(stored);
  return flags == Flags::EachValue ? stored : stored * 0xFF;
}

/// The reference decoder. Every product is exact in float32, so their order does not matter.
template <Layout L>
void decode_block(const CodebookBlock& block, float* __restrict values) {
  static constexpr auto table = L.table;
  constexpr int entry_values = L.codebook.entry_values;
  const float unit = half_to_float(scale_of(block)) / L.scale_divisor;
  for (int first = 0; first < L.block; first += entry_values) {
    const float scale = unit * static_cast<float>(2 * block.subs[first / L.group] + 1);
    const int entry = first / entry_values;
    const int index = block.low_indices[entry] | block.high_indices[entry] << 8;
    const unsigned flags = flags_of<L>(block, first / 8) >> (first % 8);
#pragma GCC unroll 8
    for (int i = 0; i < entry_values; ++i) {
      const unsigned code = codebook_code<L.codebook>(index, i) + 8 * (flags >> i & 1);
      values[first + i] = scale * static_cast<float>(table[code]);
    }
  }
}

}  // namespace packmul
