#pragma once

// Reads and writes one row's words in the lines of a tile.

#include <array>
#include <bit>
#include <cstring>

#include "tiles/geometry.hpp"

namespace packmul::rows {

static_assert(std::endian::native == std::endian::little);

using Index = std::int64_t;

template <class T>
T read(const std::uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(std::uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <int Bits, int Quads>
void put_quads(const std::uint8_t* numbers, std::uint8_t* words) {
  constexpr auto& places = packing<Bits, Quads>;
  std::array<std::uint32_t, Packing<Bits, Quads>::lines> packed{};
#pragma GCC unroll 16
  for (int quad = 0; quad < Quads; ++quad) {
    const auto four = read<std::uint32_t>(numbers + 4 * quad);
#pragma GCC unroll 3
    for (const Piece& piece : places.pieces[quad]) {
      packed[piece.line] |= (four & (piece.mask * each_byte)) << piece.shift;
    }
  }
  for (std::size_t line = 0; line < packed.size(); ++line) {
    write(words + line * line_bytes, packed[line]);
  }
}

template <int Bits, int Quads>
void get_quads(const std::uint8_t* words, std::uint8_t* __restrict numbers) {
  constexpr auto& places = packing<Bits, Quads>;
#pragma GCC unroll 16
  for (int quad = 0; quad < Quads; ++quad) {
    std::uint32_t four = 0;
#pragma GCC unroll 3
    for (const Piece& piece : places.pieces[quad]) {
      const auto word = read<std::uint32_t>(words + piece.line * line_bytes);
      four |= (word >> piece.shift) & (piece.mask * each_byte);
    }
    write(numbers + 4 * quad, four);
  }
}

}  // namespace packmul::rows
