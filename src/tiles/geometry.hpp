#pragma once

// The private layout of tiles. docs/architecture.md draws it.
//
// A tile is 16 rows. A line is 64 bytes: one 32-bit word for each row. A quad is a line of bytes:
// four consecutive numbers of each row, which is what a dot-product instruction takes. A step is
// 32 columns. A tile is a run of records, each the scales of one block and then its steps.
//
// Everything here runs at compile time, so that no code is shared between instruction sets.

#include "formats/base_three.hpp"
#include "formats/layout.hpp"
#include "packmul/format.hpp"

namespace packmul {

inline constexpr int tile_rows = 16;
inline constexpr int line_bytes = 64;
inline constexpr int half_line_bytes = 32;  // one float16 for each row
inline constexpr int step_columns = 32;
inline constexpr int step_quads = 8;

struct RecordGeometry {
  int record_columns = step_columns;
  int record_bytes = 0;
  int subs_at = 0;  // the scales are at 0 and the offsets follow them
  int sub_quads = 0;
  int sub_bits = 0;  // as stored
  int high_indices_at = 0;
  int flags_at = 0;
  int steps_at = 0;
  int step_bytes = 0;
};

/// The head of a grouped format's tile has an entry for each group: the scale of each row, then any
/// zero points. Its records are bare steps. Small floats lie there column by column, 16 bytes each.
struct GroupedHead {
  std::size_t bytes = 0;
  unsigned group = 0;
  int entry_bytes = 0;
  int zero_points_at = 0;  // 0 without them
  ScaleType scale_type = ScaleType::Float32;
};

consteval void place_codes(const Layout& layout, RecordGeometry& geometry) {
  const int planes = layout.offset == Offset::None ? 1 : 2;
  const int groups = layout.block / layout.group;
  geometry.step_bytes = layout.code_bits * line_bytes;
  if (layout.scale == Scale::Grouped) return;
  geometry.subs_at = layout.scale == Scale::Half ? planes * half_line_bytes : groups * tile_rows;
  geometry.sub_quads = layout.sub_bits > 0 ? planes * groups / 4 : 0;
  geometry.sub_bits = geometry.sub_quads * layout.sub_bits % 8 == 0 ? layout.sub_bits : 8;
  geometry.steps_at = geometry.subs_at + geometry.sub_quads * geometry.sub_bits / 8 * line_bytes;
}

/// Whether a step ends with a line of flags, in which bit `e` of each nibble belongs to eight `e`.
/// A byte's low nibble serves the eight's first quad, and its high nibble the second.
///
/// Where flags come in even numbers, the XOR of a word's nibbles would be zero. There the step's
/// first sub-scale is XORed into the lowest nibble, and the XOR of all gives it back.
consteval bool has_flag_lines(const Layout& layout) {
  return layout.codebook.flags == Flags::EachValue || layout.codebook.flags == Flags::SevenOfEight;
}

/// Quads of indices in a step.
consteval int index_quads(const Layout& layout) {
  return step_quads / layout.codebook.entry_values;
}

/// Sub-scales get 4 bits, and a group's one flag is the fourth. A flag for each eight is a bit of
/// the line at `flags_at`.
consteval void place_indices(const Layout& layout, RecordGeometry& geometry) {
  const CodebookLayout& codebook = layout.codebook;
  const int hidden = codebook.flags == Flags::SevenOfEight ? layout.block / step_columns : 0;
  geometry.subs_at = half_line_bytes;
  geometry.sub_quads = (layout.block / layout.group - hidden) / 4;
  geometry.sub_bits = 4;
  geometry.high_indices_at = geometry.subs_at + geometry.sub_quads / 2 * line_bytes;
  geometry.flags_at =
      geometry.high_indices_at + (codebook.index_bits - 8) * index_quads(layout) * line_bytes;
  geometry.steps_at = geometry.flags_at + (codebook.flags == Flags::EachEight ? line_bytes : 0);
  geometry.step_bytes = (index_quads(layout) + (has_flag_lines(layout) ? 1 : 0)) * line_bytes;
}

consteval RecordGeometry geometry_of(const Layout& layout) {
  RecordGeometry geometry;
  if (holds_floats(layout)) {
    geometry.step_bytes =
        step_columns * (layout.family == Family::Float32 ? line_bytes : half_line_bytes);
    geometry.record_bytes = geometry.step_bytes;
    return geometry;
  }
  geometry.record_columns = layout.block;
  if (layout.family == Family::BaseThree) {
    // The public bytes, a word of each row in a line. They do not divide into steps.
    geometry.steps_at = half_line_bytes;
    geometry.record_bytes = half_line_bytes + base_three_bytes * tile_rows;
    return geometry;
  }
  if (layout.family == Family::Codebook) {
    place_indices(layout, geometry);
  } else {
    place_codes(layout, geometry);
  }
  geometry.record_bytes = geometry.steps_at + layout.block / step_columns * geometry.step_bytes;
  return geometry;
}

template <Layout L>
inline constexpr RecordGeometry geometry = geometry_of(L);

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
