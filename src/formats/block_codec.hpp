#pragma once

// Between a Block, its public bytes and its grids. The format is a template argument so that every
// loop has constant bounds and shifts.

#include <cstring>
#include <type_traits>
#include <utility>

#include "formats/byte_scales.hpp"
#include "formats/half.hpp"
#include "formats/table.hpp"

namespace packmul {

/// Calls `visit(number, byte, bit)` for each number that the field holds a part of.
template <Field F, class Visit>
void for_each_place(Visit visit) {
  constexpr int per_byte = 8 / F.width;
#pragma GCC unroll 32
  for (int run = 0; run < F.count / F.stripe; ++run) {
    for (int i = 0; i < F.stripe; ++i) {
      visit(F.first + run * F.stripe + i, F.byte + run / per_byte * F.stripe + i,
            F.bit + run % per_byte * F.width);
    }
  }
}

/// A field whose numbers are neighbours within a byte. Compilers do not vectorize those, so the
/// numbers of a byte move together, as one integer.
template <Field F>
struct Neighbours {
  static constexpr bool applies = F.stripe == 1 && F.width <= 2;
  static constexpr int per_byte = 8 / F.width;
  using Numbers = std::conditional_t<F.width == 1, std::uint64_t, std::uint32_t>;
  static constexpr Numbers mask = ~Numbers{} / 255 * ((1 << F.width) - 1);

  static void read(const std::uint8_t* __restrict bytes, std::uint8_t* __restrict numbers) {
    static constexpr auto spread = [] {
      std::array<Numbers, 256> table{};
      for (Numbers byte = 0; byte < table.size(); ++byte) {
        for (int i = 0; i < per_byte; ++i)
          table[byte] |= (byte >> (i * F.width) & mask & 0xFF) << (8 * i + F.shift);
      }
      return table;
    }();
#pragma GCC unroll 16
    for (int i = 0; i < F.count / per_byte; ++i) {
      Numbers some = 0;
      if (F.shift > 0) std::memcpy(&some, numbers + F.first + i * per_byte, sizeof some);
      some |= spread[bytes[F.byte + i]];
      std::memcpy(numbers + F.first + i * per_byte, &some, sizeof some);
    }
  }

  static void write(const std::uint8_t* __restrict numbers, std::uint8_t* __restrict bytes) {
    // The product lines them up in its top byte.
    constexpr auto gather = static_cast<Numbers>(F.width == 1 ? 0x0102040810204080 : 0x01041040);
#pragma GCC unroll 16
    for (int i = 0; i < F.count / per_byte; ++i) {
      Numbers some;
      std::memcpy(&some, numbers + F.first + i * per_byte, sizeof some);
      bytes[F.byte + i] =
          static_cast<std::uint8_t>((some >> F.shift & mask) * gather >> (8 * per_byte - 8));
    }
  }
};

template <std::size_t Index, class Visit>
void for_each_field(Visit visit) {
  [&]<std::size_t... I>(std::index_sequence<I...>) {
    const auto visit_used = [&]<Field F>() {
      if constexpr (F.count > 0) visit.template operator()<F>();
    };
    (visit_used.template operator()<format_specs[Index].fields[I]>(), ...);
  }
  (std::make_index_sequence<format_specs[Index].fields.size()>{});
}

template <std::size_t Index>
void read_block(const std::uint8_t* __restrict bytes, Block& block) {
  constexpr const FormatSpec& spec = format_specs[Index];
  if (spec.layout.scale == Scale::Half) std::memcpy(&block.scale, bytes + spec.scale_byte, 2);
  if (spec.layout.offset != Offset::None) std::memcpy(&block.offset, bytes + spec.offset_byte, 2);
  for_each_field<Index>([&]<Field F>() {
    std::uint8_t* numbers = F.part == Part::Codes ? block.codes.data() : block.subs.data();
    if constexpr (Neighbours<F>::applies) return Neighbours<F>::read(bytes, numbers);
    for_each_place<F>([&](int number, int byte, int bit) {
      const int part = ((bytes[byte] >> bit) & ((1 << F.width) - 1)) ^ F.flip;
      // A number's low bits are listed first.
      numbers[number] =
          static_cast<std::uint8_t>(F.shift == 0 ? part : numbers[number] | (part << F.shift));
    });
  });
}

template <std::size_t Index>
void write_block(const Block& block, std::uint8_t* __restrict bytes) {
  constexpr const FormatSpec& spec = format_specs[Index];
  std::memset(bytes, 0, spec.block_bytes);
  if (spec.layout.scale == Scale::Half) std::memcpy(bytes + spec.scale_byte, &block.scale, 2);
  if (spec.layout.offset != Offset::None) std::memcpy(bytes + spec.offset_byte, &block.offset, 2);
  for_each_field<Index>([&]<Field F>() {
    const std::uint8_t* numbers = F.part == Part::Codes ? block.codes.data() : block.subs.data();
    if constexpr (Neighbours<F>::applies) return Neighbours<F>::write(numbers, bytes);
    for_each_place<F>([&](int number, int byte, int bit) {
      const int part = ((numbers[number] >> F.shift) & ((1 << F.width) - 1)) ^ F.flip;
      bytes[byte] |= static_cast<std::uint8_t>(part << bit);
    });
  });
}

/// A group's values are `origin + step * level`.
struct Grid {
  float step;
  float origin;
};

template <Layout L>
Grid grid_of(const Block& block, int group) {
  float scale = half_to_float(block.scale);
  if constexpr (L.scale == Scale::PowerOfTwo) scale = half_power_of_two(block.subs[group]);
  if constexpr (L.scale == Scale::Float8) scale = float8_scale(block.subs[group]) / 2;
  float offset = L.offset == Offset::None ? 0 : half_to_float(block.offset);
  if constexpr (L.sub_bits > 0) {
    scale *= static_cast<float>(block.subs[group] - L.sub_zero);
    offset *= static_cast<float>(block.subs[L.block / L.group + group]);
  }
  return {scale, L.offset == Offset::Subtracted ? -offset : offset};
}

}  // namespace packmul
