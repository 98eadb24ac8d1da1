#pragma once

// The private layout of tiles. docs/architecture.md draws it.
//
// A tile is 16 rows. A line is 64 bytes: one 32-bit word for each row. A quad is a line of bytes:
// four consecutive numbers of each row, which is what a dot-product instruction takes. A step is
// 32 columns. A tile is a run of records, each the scales of one block and then its steps.
//
// Everything here runs at compile time, so that no code is shared between instruction sets.

#include "formats/layout.hpp"

namespace packmul {

inline constexpr int tile_rows = 16;
inline constexpr int line_bytes = 64;
inline constexpr int half_line_bytes = 32;  // one float16 for each row
inline constexpr int step_columns = 32;
inline constexpr int step_quads = 8;

struct Geometry {
  int record_columns = step_columns;
  int record_bytes = 0;
  int subs_at = 0;  // the scales are at 0 and the offsets follow them
  int sub_quads = 0;
  int sub_bits = 0;  // as stored
  int steps_at = 0;
  int step_bytes = 0;
  int step_stride = 0;
};

consteval Geometry geometry_of(const Layout& layout) {
  Geometry geometry;
  if (layout.family == Family::Codes) {
    const int planes = layout.offset == Offset::None ? 1 : 2;
    geometry.record_columns = layout.block;
    geometry.subs_at = planes * half_line_bytes;
    geometry.sub_quads = layout.sub_bits > 0 ? planes * layout.block / layout.group / 4 : 0;
    geometry.sub_bits = geometry.sub_quads * layout.sub_bits % 8 == 0 ? layout.sub_bits : 8;
    geometry.steps_at = geometry.subs_at + geometry.sub_quads * geometry.sub_bits / 8 * line_bytes;
    geometry.step_bytes = layout.code_bits * line_bytes;
  } else {
    geometry.step_bytes = step_columns * half_line_bytes;
  }
  const int steps = geometry.record_columns / step_columns;
  geometry.record_bytes = geometry.steps_at + steps * geometry.step_bytes;
  geometry.step_stride = steps == 1 ? geometry.record_bytes : geometry.step_bytes;
  return geometry;
}

template <Layout L>
inline constexpr Geometry geometry = geometry_of(L);

/// Some bits of a quad: in each byte of `line`, those that land in `mask` after a right `shift`.
struct Piece {
  int line = 0;
  int shift = 0;
  int mask = 0;
};

inline constexpr int max_pieces = 3;

/// Where `Quads` quads of `Bits`-bit numbers lie in `Quads * Bits / 8` lines. Each byte holds as
/// many whole numbers as fit, which one mask extracts. The spare top bits of all lines, strung
/// together, hold the remaining quads.
template <int Bits, int Quads>
struct Packing {
  static constexpr int lines = Quads * Bits / 8;
  int most_pieces = 1;
  Piece pieces[Quads][max_pieces];

  consteval Packing() {
    constexpr int whole = 8 / Bits;
    constexpr int spare = 8 - whole * Bits;
    int line = 0;
    int used = 0;
    for (int quad = 0; quad < Quads; ++quad) {
      if (quad < lines * whole) {
        pieces[quad][0] = {quad / whole, quad % whole * Bits, (1 << Bits) - 1};
        continue;
      }
      for (int count = 0, filled = 0; filled < Bits;) {
        const int width = Bits - filled < spare - used ? Bits - filled : spare - used;
        pieces[quad][count++] = {line, 8 - spare + used - filled, ((1 << width) - 1) << filled};
        if (count > most_pieces) most_pieces = count;
        filled += width;
        used += width;
        if (used == spare) {
          ++line;
          used = 0;
        }
      }
    }
  }
};

template <int Bits, int Quads>
inline constexpr Packing<Bits, Quads> packing{};

inline constexpr unsigned each_byte = 0x01010101;

}  // namespace packmul
