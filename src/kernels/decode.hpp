#pragma once

// From tiles to codes, scales and values in registers. With constant indices, the look-ups in
// `packing` fold into a shift and a mask.

#include "kernels/loops.hpp"

namespace packmul::PACKMUL_ISA {

/// Kernels see a table's levels as 8-bit codes around 128.
template <Layout L>
inline constexpr int zero_code = L.has_table ? 128 : L.code_zero;
template <Layout L>
inline constexpr int lowest_code = L.has_table ? L.table.front() + 128 : 0;
template <Layout L>
inline constexpr int highest_code = L.has_table ? L.table.back() + 128 : (1 << L.code_bits) - 1;

template <Layout L>
inline constexpr int span_groups = span_columns / L.group;
template <Layout L>
inline constexpr int step_groups = step_columns / L.group;
template <Layout L>
inline constexpr int group_quads = L.group / 4;
template <Layout L>
inline constexpr int span_bytes =
    (span_columns / geometry<L>.record_columns) * geometry<L>.record_bytes;

template <Layout L>
PACKMUL_INLINE const std::uint8_t* span_at(const Task& task, int tile, std::int64_t span) {
  return task.tiles + tile * task.tile_stride + span * span_bytes<L>;
}

template <Layout L>
PACKMUL_INLINE const std::uint8_t* step_at(const std::uint8_t* span, int step) {
  return span + geometry<L>.steps_at + step * geometry<L>.step_stride;
}

/// Asks for this step's share of a later span of the same tile. Hardware alone does not look far
/// enough ahead to keep memory busy.
template <Layout L>
PACKMUL_INLINE void prefetch_step(const std::uint8_t* span, int step) {
  constexpr int share = span_bytes<L> / span_steps;
  constexpr int distance = span_bytes<L> + 1024;
  prefetch<share>(span, distance + step * share);
}

template <int Bits, int Quads>
PACKMUL_INLINE Words read_quad(const std::uint8_t* lines, int quad) {
  constexpr auto& places = packing<Bits, Quads>;
  Words numbers{};
  PACKMUL_UNROLL
  for (int i = 0; i < places.most_pieces; ++i) {
    const Piece& piece = places.pieces[quad][i];
    const Words line = read_line<U32>(lines + piece.line * line_bytes);
    numbers = numbers | ((line >> piece.shift) & (piece.mask * each_byte));
  }
  return numbers;
}

struct CodeTable {
  std::uint8_t codes[vector_bytes];
};

template <Layout L>
inline constexpr CodeTable code_table = [] {
  CodeTable table{};
  for (int i = 0; i < vector_bytes; ++i) table.codes[i] = L.table[i % 16] + zero_code<L>;
  return table;
}();

template <Layout L>
PACKMUL_INLINE Words read_codes(const std::uint8_t* step, int quad) {
  const Words codes = read_quad<L.code_bits, step_quads>(step, quad);
  if constexpr (L.has_table) return each<look_up>(read<U32>(code_table<L>.codes), codes);
  return codes;
}

/// The quad that holds sub-scale `index`. Sub-offsets follow the sub-scales.
template <Layout L>
PACKMUL_INLINE Words read_subs(const std::uint8_t* record, int index) {
  constexpr Geometry place = geometry<L>;
  return read_quad<place.sub_bits, place.sub_quads>(record + place.subs_at, index / 4);
}

PACKMUL_INLINE Floats byte_to_floats(const Words& quad, int index) {
  return each<to_floats>((quad >> (index % 4 * 8)) & 0xFFU);
}

/// value = code * scale + offset, which is exact for a weight of zero.
struct Affine {
  Floats scale;
  Floats offset;
};

/// Of one group of a span.
template <Layout L>
PACKMUL_INLINE Affine read_affine(const std::uint8_t* span, int group) {
  const std::uint8_t* record = L.sub_bits > 0 ? span : span + group * geometry<L>.record_bytes;
  Floats scale = read_half_line(record);
  if constexpr (L.sub_bits > 0) {
    scale = scale * (byte_to_floats(read_subs<L>(record, group), group) - float{L.sub_zero});
  }
  if constexpr (L.offset == Offset::None) {
    return {scale, scale * float{-zero_code<L>}};
  } else if constexpr (L.offset == Offset::Added) {
    return {scale, read_half_line(record + half_line_bytes)};
  } else {
    const int index = span_groups<L> + group;
    const Floats offset = read_half_line(record + half_line_bytes) * -1.0F;
    return {scale, offset * byte_to_floats(read_subs<L>(record, index), index)};
  }
}

template <Layout L>
[[gnu::noinline]] void read_affines(const std::uint8_t* __restrict span, int steps,
                                    Affine* __restrict groups) {
  if constexpr (L.sub_bits > 0) {
    PACKMUL_UNROLL
    for (int group = 0; group < span_groups<L>; ++group)
      groups[group] = read_affine<L>(span, group);
  } else {
    for (int step = 0; step < steps; ++step) groups[step] = read_affine<L>(span, step);
  }
}

/// Calls `visit(step, column_in_step, values)` for each column of a span, in order.
template <Layout L, class Visit>
PACKMUL_INLINE void for_each_column(const std::uint8_t* span, int steps, Visit visit) {
  [[maybe_unused]] Affine groups[span_groups<L>];
  if constexpr (L.family == Family::Codes) read_affines<L>(span, steps, groups);
  for (int step = 0; step < steps; ++step) {
    prefetch_step<L>(span, step);
    const std::uint8_t* lines = step_at<L>(span, step);
    if constexpr (L.family == Family::Codes) {
      PACKMUL_UNROLL
      for (int quad = 0; quad < step_quads; ++quad) {
        const Affine& group = groups[step * step_groups<L> + quad / group_quads<L>];
        Words codes = read_codes<L>(lines, quad);
        pin_line(codes);
        PACKMUL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Floats code = each<to_floats>(each<byte_of>(codes, i));
          visit(step, 4 * quad + i, each<multiply_add>(code, group.scale, group.offset));
        }
      }
    } else if constexpr (L.family == Family::Float16) {
      PACKMUL_UNROLL
      for (int column = 0; column < step_columns; ++column) {
        visit(step, column, read_half_line(lines + column * half_line_bytes));
      }
    } else {
      PACKMUL_UNROLL
      for (int column = 0; column < step_columns; column += 2) {
        const Words pair = read_line<U32>(lines + column * half_line_bytes);
        visit(step, column, each<as<F32, U32>>(pair << 16));
        visit(step, column + 1, each<as<F32, U32>>(pair & 0xFFFF0000U));
      }
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
