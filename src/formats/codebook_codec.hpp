#pragma once

// Between a CodebookBlock and its public bytes.

#include <cstring>
#include <numeric>
#include <type_traits>
#include <utility>

#include "formats/codebooks.hpp"
#include "formats/table.hpp"

namespace packmul {

template <CodebookLayout C>
inline constexpr int entry_code_bits = C.entry_values == 8 ? 2 : 3;

/// The codes of its values, from the lowest bits up.
template <CodebookLayout C>
constexpr int codebook_entry(int index) {
  constexpr const std::uint16_t* books[]{codebooks::iq1,   codebooks::iq2_xxs, codebooks::iq2_xs,
                                         codebooks::iq2_s, codebooks::iq3_xxs, codebooks::iq3_s};
  constexpr const std::uint16_t* entries = books[static_cast<int>(C.book)];
  return entries[index];
}

/// The code of one value of an entry, without its flag.
template <CodebookLayout C>
constexpr int codebook_code(int index, int value) {
  constexpr int bits = entry_code_bits<C>;
  return codebook_entry<C>(index) >> (bits * value) & ((1 << bits) - 1);
}

template <Member M>
auto* numbers_of(auto& block) {
  if constexpr (M == Member::Scale) return block.scale_nibbles.data();
  if constexpr (M == Member::Subs) return block.subs.data();
  if constexpr (M == Member::LowIndices) return block.low_indices.data();
  if constexpr (M == Member::HighIndices) return block.high_indices.data();
  if constexpr (M == Member::Flags) return block.flags.data();
}

/// Moves the numbers of one field, in loops that compilers vectorize.
template <BitField F>
struct FieldCodec {
  static constexpr std::uint32_t mask = (1U << F.width) - 1;
  /// Single numbers' places repeat after this many, which is a whole number of bytes.
  static constexpr int period = 8 / std::gcd(F.run_stride(), 8);
  static constexpr int unit_bits = F.run_stride() == 16 ? 16 : 8;
  using Unit = std::conditional_t<unit_bits == 16, std::uint16_t, std::uint8_t>;
  using Run = std::conditional_t<(F.run * F.width > 16), std::uint32_t, std::uint16_t>;
  static_assert(F.run == 1 || (F.run == 4 && F.bit == 0));

  static void read(const std::uint8_t* __restrict bytes, std::uint8_t* __restrict numbers) {
    if constexpr (F.run == 4) {
#pragma GCC unroll 1
      for (int i = 0; i < F.count / 4; ++i) {
        Run run;
        std::memcpy(&run, bytes + F.byte + i * (F.run_stride() / 8), sizeof run);
        std::uint32_t four = 0;
        for (int j = 0; j < 4; ++j) four |= (run & mask << (j * F.width)) << (j * (8 - F.width));
        std::memcpy(numbers + 4 * i, &four, sizeof four);
      }
    } else {
      for_each_place([&](int number, int byte, int bit) {
        Unit unit;
        std::memcpy(&unit, bytes + byte, sizeof unit);
        numbers[number] = unit >> bit & mask;
      });
    }
  }

  /// ORs them in.
  static void write(const std::uint8_t* __restrict numbers, std::uint8_t* __restrict bytes) {
    if constexpr (F.run == 4) {
      for (int i = 0; i < F.count / 4; ++i) {
        Run run;
        std::memcpy(&run, bytes + F.byte + i * (F.run_stride() / 8), sizeof run);
        for (int j = 0; j < 4; ++j) run |= std::uint32_t{numbers[4 * i + j]} << (j * F.width);
        std::memcpy(bytes + F.byte + i * (F.run_stride() / 8), &run, sizeof run);
      }
    } else {
      for_each_place([&](int number, int byte, int bit) {
        bytes[byte + bit / 8] |= numbers[number] << (bit % 8);
      });
    }
  }

 private:
  template <class Visit>
  static void for_each_place(Visit visit) {
#pragma GCC unroll 1
    for (int turn = 0; turn < F.count / period; ++turn) {
#pragma GCC unroll 8
      for (int i = 0; i < period; ++i) {
        const int bit = F.bit + i * F.run_stride();
        visit(turn * period + i, F.byte + turn * (period * F.run_stride() / 8) + bit / unit_bits,
              bit % unit_bits);
      }
    }
  }
};

template <std::size_t Index, class Visit>
void for_each_bit_field(Visit visit) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    (visit.template operator()<format_specs[Index].bit_fields[I]>(), ...);
  }
  (std::make_index_sequence<format_specs[Index].bit_fields.size()>{});
}

template <std::size_t Index>
void read_block(const std::uint8_t* __restrict bytes, CodebookBlock& block) {
  for_each_bit_field<Index>(
      [&]<BitField F>() { FieldCodec<F>::read(bytes, numbers_of<F.part>(block)); });
}

template <std::size_t Index>
void write_block(const CodebookBlock& block, std::uint8_t* __restrict bytes) {
  std::memset(bytes, 0, format_specs[Index].block_bytes);
  for_each_bit_field<Index>(
      [&]<BitField F>() { FieldCodec<F>::write(numbers_of<F.part>(block), bytes); });
}

inline std::uint16_t scale_of(const CodebookBlock& block) {
  const auto& nibbles = block.scale_nibbles;
  return nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12;
}

}  // namespace packmul
