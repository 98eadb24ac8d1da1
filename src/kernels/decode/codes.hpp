#pragma once

// From tiles to codes, scales and values in registers. With constant indices, the look-ups in
// `packing` fold into a shift and a mask.

#include <type_traits>

#include "kernels/decode/grouped.hpp"

namespace packmul::PACKMUL_ISA {

consteval int farthest_level(const Layout& layout, int sign) {
  int farthest = 0;
  for (const std::int8_t level : layout.table) farthest = larger(farthest, sign * level);
  return farthest;
}

/// Kernels see a table's levels as 8-bit codes, counted from the lowest.
template <Layout L>
inline constexpr int zero_code = L.has_table ? farthest_level(L, -1) : L.code_zero;
template <Layout L>
inline constexpr int highest_code = L.has_table ? zero_code<L> + farthest_level(L, 1)
                                                : L.top_code();

/// Kernels take each step of a wider group for a group of its own.
template <Layout L>
inline constexpr int group_columns = smaller(L.group, step_columns);
template <Layout L>
inline constexpr int span_groups = span_columns / group_columns<L>;
template <Layout L>
inline constexpr int step_groups = step_columns / group_columns<L>;
template <Layout L>
inline constexpr int group_quads = group_columns<L> / 4;
template <Layout L>
inline constexpr int span_bytes =
    (span_columns / geometry<L>.record_columns) * geometry<L>.record_bytes;

template <Layout L>
using Span = std::conditional_t<is_grouped<L>, GroupedSpan, const std::uint8_t*>;

/// A span of the tile whose records are at `records` from the stored `column` on.
template <Layout L>
PACKMUL_INLINE Span<L> span_from(const std::uint8_t* records, const GroupedHead& head,
                                 unsigned column, std::int64_t span) {
  const std::uint8_t* bytes = records + span * span_bytes<L>;
  if constexpr (is_grouped<L>) {
    const std::size_t before = column / step_columns * std::size_t{geometry<L>.step_bytes};
    return {bytes, records - before - head.bytes, &head,
            column + static_cast<unsigned>(span) * span_columns};
  } else {
    return bytes;
  }
}

/// A tile that the task lacks repeats the last one, so that kernels need no shorter version. Nobody
/// reads its sums.
template <Layout L>
PACKMUL_INLINE Span<L> span_at(const Task& task, int tile, std::int64_t span) {
  tile = smaller(tile, task.tile_count - 1);
  return span_from<L>(task.tiles + tile * task.tile_stride, task.head, task.stored_column, span);
}

template <Layout L>
PACKMUL_INLINE const std::uint8_t* step_at(const std::uint8_t* span, int step) {
  constexpr RecordGeometry place = geometry<L>;
  constexpr unsigned record_steps = place.record_columns / step_columns;
  const std::size_t records = record_steps == span_steps ? 0 : step / record_steps;
  constexpr std::size_t gap = place.record_bytes - record_steps * place.step_bytes;
  return span + place.steps_at + step * std::ptrdiff_t{place.step_bytes} + records * gap;
}

/// How far ahead to prefetch. A kernel that `Streams` waits for memory, and takes a step from each
/// of `stream_tiles` tiles in turn. Any other fetches the span that it will need next. The hardware
/// lags behind the bursts of wide groups.
template <Layout L, bool Streams>
inline constexpr int prefetch_distance = Streams ? (L.group > step_columns && stream_prefetch == 0
                                                        ? 1024
                                                        : stream_prefetch)
                                                 : span_bytes<L>;

/// Asks for as many bytes as a step takes.
template <Layout L, bool Streams>
PACKMUL_INLINE void prefetch_step(const std::uint8_t* span, int step) {
  constexpr int share = span_bytes<L> / span_steps;
  if constexpr (constexpr int ahead = prefetch_distance<L, Streams>; ahead != 0)
    prefetch<share>(span, geometry<L>.steps_at + ahead + step * share);
}

template <int Bits, int Quads>
PACKMUL_INLINE Words read_quad(const std::uint8_t* lines, int quad) {
  constexpr auto& places = packing<Bits, Quads>;
  // Loading the lines again for their spare bits is cheaper than spilling them.
  if constexpr (PACKMUL_HAS_NEON && Quads == step_quads && 8 % Bits != 0) {
    if (quad >= places.lines * (8 / Bits)) forget(lines);
  }
  Words numbers{};
  PACKMUL_UNROLL
  for (int i = 0; i < places.most_pieces; ++i) {
    const Piece& piece = places.pieces[quad][i];
    const Words line = read_line<U32>(lines + piece.line * line_bytes);
#if PACKMUL_HAS_NEON
    numbers = numbers | each<bits_of_bytes>(line, piece.shift, piece.mask);
#else
    numbers = numbers | ((line >> piece.shift) & (piece.mask * each_byte));
#endif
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
PACKMUL_INLINE Words to_levels(const Words& codes) {
  if constexpr (L.has_table) return each<look_up>(read<U32>(code_table<L>.codes), codes);
  return codes;
}

template <Layout L>
PACKMUL_INLINE Words read_codes(const std::uint8_t* step, int quad) {
  return to_levels<L>(read_quad<L.code_bits, step_quads>(step, quad));
}

/// Where dot products take only signed bytes, codes that pass 127 are lowered by this much.
template <Layout L>
inline constexpr int code_drop = byte_bias == 0 && 127 < highest_code<L> ? 128 : 0;

/// Codes less `code_drop`.
template <Layout L>
PACKMUL_INLINE Words read_dot_codes(const std::uint8_t* step, int quad) {
  if constexpr (code_drop<L> == 0) {
    return read_codes<L>(step, quad);
  } else if constexpr (L.has_table) {
    return each<look_up>(read<U32>(code_table<L>.codes) ^ 0x80808080U,
                         read_quad<L.code_bits, step_quads>(step, quad));
  } else {
    return to_dot_bytes(read_codes<L>(step, quad));
  }
}

/// The quad that holds sub-scale `index`. Sub-offsets follow the sub-scales.
template <Layout L>
PACKMUL_INLINE Words read_subs(const std::uint8_t* record, int index) {
  constexpr RecordGeometry place = geometry<L>;
  return read_quad<place.sub_bits, place.sub_quads>(record + place.subs_at, index / 4);
}

PACKMUL_INLINE Floats byte_to_floats(const Words& quad, int index) {
  return each<to_floats>((quad >> (index % 4 * 8)) & 0xFFU);
}

/// For the lowest byte this gives zero, since subnormals are slow on some processors.
PACKMUL_INLINE F32 power_of_two(U32 bytes) { return as<F32>(bytes << 23); }

/// Half the value of an unsigned E4M3, with 0x7F as zero.
PACKMUL_INLINE F32 half_float8(U32 bytes) {
  const U32 bits = bytes & ~as<U32>(bytes == 0x7FU);
  const auto normal = as<F32>(((bits << 20) & (0x7FU << 20)) + (119U << 23));
  // Below the first exponent, the second is the right value and the smaller one.
  return smaller(normal, multiply_add(normal, splat(2.0F), splat(-0x1p-7F)));
}

/// The record that holds a group of a span.
template <Layout L>
PACKMUL_INLINE const std::uint8_t* record_at(const std::uint8_t* span, int group) {
  constexpr unsigned record_groups = L.block / group_columns<L>;
  return L.block == span_columns
             ? span
             : span + group / record_groups * std::size_t{geometry<L>.record_bytes};
}

/// What a level of 1 is worth in a group of a span, apart from any sub-scale.
template <Layout L>
PACKMUL_INLINE Floats read_scale(const std::uint8_t* span, int group) {
  [[maybe_unused]] const std::uint8_t* record = record_at<L>(span, group);
  constexpr float unit = 1.0F / L.scale_divisor;
  if constexpr (L.scale == Scale::Row) {
    return filled(splat(unit));
  } else if constexpr (L.scale == Scale::Half) {
    return L.scale_divisor == 1 ? read_half_line(record) : read_half_line(record) * unit;
  } else {
    constexpr unsigned record_groups = L.block / L.group;
    const Words bytes = read_quarter_line(record + group % record_groups * tile_rows);
    if constexpr (L.scale == Scale::PowerOfTwo) return each<power_of_two>(bytes) * unit;
    return each<half_float8>(bytes) * (2 * unit);
  }
}

/// value = code * scale + offset, which is exact for a weight of zero.
struct Affine {
  Floats scale;
  Floats offset;
};

/// Of one group of a span.
template <Layout L>
PACKMUL_INLINE Affine read_affine(const std::uint8_t* span, int group) {
  const std::uint8_t* record = record_at<L>(span, group);
  Floats scale = read_scale<L>(span, group);
  if constexpr (L.sub_bits > 0) {
    scale = scale * (byte_to_floats(read_subs<L>(record, group), group) - float{L.sub_zero});
  }
  if constexpr (L.offset == Offset::None) {
    return {scale * float{L.level_step}, scale * float{-zero_code<L>}};
  } else if constexpr (L.offset == Offset::Added) {
    return {scale, read_half_line(record + half_line_bytes)};
  } else {
    const int index = span_groups<L> + group;
    const Floats offset = read_half_line(record + half_line_bytes) * -1.0F;
    return {scale, offset * byte_to_floats(read_subs<L>(record, index), index)};
  }
}

/// Only integer codes use the offset.
template <Layout L>
PACKMUL_INLINE Affine affine_of(const GroupReader<L>& reader) {
  const Floats scale = reader.scale();
  if constexpr (L.element != Element::Integers) return {scale, {}};
  return {scale, each<to_floats>(reader.zero_point(zero_code<L>)) * scale * -1.0F};
}

template <Layout L>
PACKMUL_INLINE Affine read_affine(const GroupedSpan& span, int group) {
  return affine_of(GroupReader<L>(span, group * group_columns<L>));
}

template <Layout L>
[[gnu::noinline]] void read_affines(const GroupedSpan& span, int steps, Affine* __restrict groups) {
  GroupReader<L> reader(span, 0);
  Affine affine = affine_of(reader);
  for (int group = 0; group < steps * step_groups<L>; ++group) {
    if (group > 0 && reader.advance(group_columns<L>)) affine = affine_of(reader);
    groups[group].scale = affine.scale;
    if constexpr (L.element == Element::Integers) groups[group].offset = affine.offset;
  }
}

/// The value of byte `index` of each word.
template <Layout L>
PACKMUL_INLINE Floats value_in_quad(const Words& codes, int index, const Affine& group) {
  if constexpr (has_float_table<L>) {
    const float* levels = &float_table<L.element>.levels[0];
#if PACKMUL_HAS_NEON
    return each<look_up_floats_of_byte>(levels, codes, index) * group.scale;
#else
    return each<look_up_floats>(levels, codes >> (8 * index)) * group.scale;
#endif
  } else {
    return each<multiply_add>(each<to_floats>(each<byte_of>(codes, index)), group.scale,
                              group.offset);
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
    for (int group = 0; group < steps * step_groups<L>; ++group) {
      groups[group] = read_affine<L>(span, group);
    }
  }
}

/// Calls `visit(column, values)` for a step of codes, which `quads(index)` gives in order.
template <Layout L, class Quads, class Visit>
PACKMUL_INLINE void for_each_value(Quads quads, const Affine* groups, Visit visit) {
  PACKMUL_UNROLL
  for (int part = 0; part < step_groups<L>; ++part) {
    const Affine& group = groups[part];
    PACKMUL_UNROLL
    for (int quad = part * group_quads<L>; quad < (part + 1) * group_quads<L>; ++quad) {
      Words codes = quads(quad);
      pin_line(codes);
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) visit(4 * quad + i, value_in_quad<L>(codes, i, group));
    }
  }
}

/// With its sign moved up, a 6-bit float is an 8-bit one with a smaller exponent.
template <Layout L>
PACKMUL_INLINE Words widen_six_bits(const std::uint8_t* lines, int quad) {
  const Words codes = read_codes<L>(lines, quad);
  return (codes & 0x1F * each_byte) | (codes & 0x20 * each_byte) << 2;
}

/// As `for_each_value`, for a step as a tile holds it.
template <Layout L, class Visit>
PACKMUL_INLINE void for_each_coded(const std::uint8_t* lines, const Affine* groups, Visit visit) {
  if constexpr (has_small_floats<L>) {
    Words bytes[L.code_bits == 6 ? step_quads : 1];
    if constexpr (L.code_bits == 6) {
      PACKMUL_UNROLL
      for (int quad = 0; quad < step_quads; ++quad) bytes[quad] = widen_six_bits<L>(lines, quad);
      lines = reinterpret_cast<const std::uint8_t*>(bytes);
      forget(lines);
    }
    PACKMUL_UNROLL
    for (int column = 0; column < step_columns; ++column) {
      visit(column, read_small_floats<L>(lines + column * tile_rows) *
                        groups[column / group_columns<L>].scale);
    }
  } else {
    for_each_value<L>([&](int quad) PACKMUL_INLINE_LAMBDA { return read_codes<L>(lines, quad); },
                      groups, visit);
  }
}

/// The same for a step of a float format. It prefetches `Ahead` bytes ahead, unless that is 0.
template <Layout L, int Ahead, class Visit>
PACKMUL_INLINE void for_each_float(const std::uint8_t* lines, Visit visit) {
  constexpr int line_columns = L.family == Family::Float32 ? 1 : 2;
  PACKMUL_UNROLL
  for (int column = 0; column < step_columns; column += line_columns) {
    const std::uint8_t* line = lines + column / line_columns * line_bytes;
    if constexpr (Ahead != 0) prefetch<line_bytes>(line, Ahead);
    if constexpr (L.family == Family::Float32) {
      visit(column, read_line<F32>(line));
    } else if constexpr (L.family == Family::Float16) {
      visit(column, read_half_line(line));
      visit(column + 1, read_half_line(line + half_line_bytes));
    } else {
      const Words pair = read_line<U32>(line);
      visit(column, each<as<F32, U32>>(pair << 16));
      visit(column + 1, each<as<F32, U32>>(pair & 0xFFFF0000U));
    }
  }
}

/// Decodes a span of one tile to floats.
template <Layout L>
class SpanColumns {
 public:
  PACKMUL_INLINE void open(Span<L> span, [[maybe_unused]] int steps) {
    span_ = span;
    if constexpr (L.family == Family::Codes) read_affines<L>(span, steps, groups_);
  }

  /// Calls `visit(column_in_step, values)` for each column of the step, in order.
  template <bool Streams, class Visit>
  PACKMUL_INLINE void for_each(int step, Visit visit) const {
    const std::uint8_t* lines = step_at<L>(span_, step);
    if constexpr (L.family == Family::Codes) {
      prefetch_step<L, Streams>(span_, step);
      for_each_coded<L>(lines, groups_ + step * step_groups<L>, visit);
    } else {
      for_each_float<L, prefetch_distance<L, Streams>>(lines, visit);
    }
  }

  /// The same without the groups' scales, for a format that has no offsets.
  template <bool Streams, class Visit>
  PACKMUL_INLINE void for_each_level(int step, Visit visit) const {
    Affine ones[step_groups<L>];
    PACKMUL_UNROLL
    for (Affine& one : ones) one = {filled(splat(1.0F)), {}};
    prefetch_step<L, Streams>(span_, step);
    for_each_coded<L>(step_at<L>(span_, step), ones, visit);
  }

  [[nodiscard]] PACKMUL_INLINE const Floats& scale(int step, int column) const {
    return groups_[step * step_groups<L> + column / group_columns<L>].scale;
  }

 private:
  const std::uint8_t* span_;
  Affine groups_[L.family == Family::Codes ? span_groups<L> : 1];
};

/// Calls `visit(step, column_in_step, values)` for each column of a span, and prefetches the next.
template <Layout L, class Visit>
PACKMUL_INLINE void for_each_column(Span<L> span, int steps, Visit visit) {
  SpanColumns<L> columns;
  columns.open(span, steps);
  for (int step = 0; step < steps; ++step) {
    columns.template for_each<false>(step,
                                     [&](int column, const Floats& values)
                                         PACKMUL_INLINE_LAMBDA { visit(step, column, values); });
  }
}

}  // namespace packmul::PACKMUL_ISA
