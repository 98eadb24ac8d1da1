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

/// A tile that the task lacks repeats the last one, so that kernels need no shorter version. Nobody
/// reads its sums.
template <Layout L>
PACKMUL_INLINE const std::uint8_t* span_at(const Task& task, int tile, std::int64_t span) {
  return task.tiles + smaller(tile, task.tile_count - 1) * task.tile_stride + span * span_bytes<L>;
}

template <Layout L>
PACKMUL_INLINE const std::uint8_t* step_at(const std::uint8_t* span, int step) {
  return span + geometry<L>.steps_at + step * geometry<L>.step_stride;
}

/// How far ahead to prefetch in a kernel that takes a step from each of `Tiles` tiles in turn.
/// Memory serves four such streams up to half again as fast as one. A kernel on a single tile
/// fetches the span that it will need next.
template <Layout L, int Tiles>
inline constexpr int prefetch_distance = Tiles > 1 ? stream_prefetch : span_bytes<L>;

template <Layout L, int Tiles>
inline constexpr bool prefetches = (prefetch_distance<L, Tiles> != 0);

/// Asks for as many bytes as a step takes.
template <Layout L, int Tiles>
PACKMUL_INLINE void prefetch_step(const std::uint8_t* span, int step) {
  constexpr int share = span_bytes<L> / span_steps;
  if constexpr (prefetches<L, Tiles>)
    prefetch<share>(span, geometry<L>.steps_at + prefetch_distance<L, Tiles> + step * share);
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

/// Decodes a span of one tile to floats.
template <Layout L>
class SpanColumns {
 public:
  PACKMUL_INLINE void open(const std::uint8_t* span, [[maybe_unused]] int steps) {
    span_ = span;
    if constexpr (L.family == Family::Codes) read_affines<L>(span, steps, groups_);
  }

  /// Calls `visit(column_in_step, values)` for each column of the step, in order.
  template <int Tiles, class Visit>
  PACKMUL_INLINE void for_each(int step, Visit visit) const {
    const std::uint8_t* lines = step_at<L>(span_, step);
    if constexpr (L.family == Family::Codes) {
      prefetch_step<L, Tiles>(span_, step);
      PACKMUL_UNROLL
      for (int part = 0; part < step_groups<L>; ++part) {
        const Affine& group = groups_[step * step_groups<L> + part];
        PACKMUL_UNROLL
        for (int quad = part * group_quads<L>; quad < (part + 1) * group_quads<L>; ++quad) {
          Words codes = read_codes<L>(lines, quad);
          pin_line(codes);
          PACKMUL_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Floats code = each<to_floats>(each<byte_of>(codes, i));
            visit(4 * quad + i, each<multiply_add>(code, group.scale, group.offset));
          }
        }
      }
    } else {
      PACKMUL_UNROLL
      for (int column = 0; column < step_columns; column += 2) {
        const std::uint8_t* line = lines + column * half_line_bytes;
        if constexpr (prefetches<L, Tiles>) prefetch<line_bytes>(line, prefetch_distance<L, Tiles>);
        if constexpr (L.family == Family::Float16) {
          visit(column, read_half_line(line));
          visit(column + 1, read_half_line(line + half_line_bytes));
        } else {
          const Words pair = read_line<U32>(line);
          visit(column, each<as<F32, U32>>(pair << 16));
          visit(column + 1, each<as<F32, U32>>(pair & 0xFFFF0000U));
        }
      }
    }
  }

 private:
  const std::uint8_t* span_;
  Affine groups_[L.family == Family::Codes ? span_groups<L> : 1];
};

/// Calls `visit(step, column_in_step, values)` for each column of a span, and prefetches the next.
template <Layout L, class Visit>
PACKMUL_INLINE void for_each_column(const std::uint8_t* span, int steps, Visit visit) {
  SpanColumns<L> columns;
  columns.open(span, steps);
  for (int step = 0; step < steps; ++step) {
    columns.template for_each<1>(step, [&](int column, const Floats& values)
                                           PACKMUL_INLINE_LAMBDA { visit(step, column, values); });
  }
}

}  // namespace packmul::PACKMUL_ISA
