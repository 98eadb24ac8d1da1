#pragma once

// The integer GEMV: one span of a few tiles times a few rows, on the weights' own codes.

#include <type_traits>

#include "kernels/decode/codes.hpp"

namespace packmul::PACKMUL_ISA {

/// Without VNNI, summing a whole group in int16 takes half the multiplications.
template <Layout L>
inline constexpr bool sums_in_shorts = !has_vnni && highest_code<L> * 128 * group_quads<L> < 32768;

/// The instruction that widens int16 sums can apply the sub-scale for free.
template <Layout L>
inline constexpr bool scales_in_ints = (L.sub_bits > 0) && !has_vnni;

/// How many quads are summed in int16 before that.
template <Layout L>
inline constexpr int quads_in_a_short = sums_in_shorts<L>
                                            ? group_quads<L>
                                            : (scales_in_ints<L>&& highest_code<L> < 128 ? 2 : 1);

/// `zero_code`, among the codes that `read_dot_codes` gives.
template <Layout L>
inline constexpr int dot_zero = zero_code<L> - code_drop<L>;

template <Layout L>
consteval Rounding rounding_for() {
  static_assert(L.sub_bits == 0 || L.block == span_columns);
  static_assert(code_drop<L> == 0 || (L.offset == Offset::None && L.level_step == 1));
  if (is_grouped<L>) {
    // The driver cuts runs down to the groups.
    const bool in_ints = has_vnni || 127 < highest_code<L>;
    return {.zero = 1,
            .group = in_ints ? span_columns : span_columns * 2 >> L.code_bits,
            .limit_pairs = in_ints && !has_vnni};
  }
  if (L.group > step_columns && 127 < highest_code<L>)
    return {.zero = dot_zero<L>, .group = L.group, .limit_pairs = !has_vnni};
  if (L.group > step_columns) {
    // The longest run of quads whose sum fits in int16.
    int run = L.group;
    while (!has_vnni && highest_code<L> * 254 * (run / 4) >= 32768) run /= 2;
    return {.zero = dot_zero<L>, .group = run};
  }
  Rounding rounding{.zero = dot_zero<L>, .group = L.group};
  rounding.limit_pairs = !has_vnni && highest_code<L> * 254 * quads_in_a_short<L> >= 32768;
  if (L.offset == Offset::Added) rounding.sums = CodeSums::Floats;
  if (L.sub_bits > 0 || L.group < step_columns) rounding.sums = CodeSums::Groups;
  return rounding;
}

template <Layout L>
using GroupSums = std::conditional_t<scales_in_ints<L>, Words, Floats>;

/// A span of one tile. Sub-scales are decoded once for all rows; other scales where they are used.
template <Layout L>
struct OpenSpan {
  const std::uint8_t* bytes;

  PACKMUL_INLINE void open(const std::uint8_t* span, int /*steps*/) { bytes = span; }
};

template <Layout L>
requires(L.sub_bits > 0) struct OpenSpan<L> {
  const std::uint8_t* bytes;
  GroupSums<L> factors[span_groups<L>];
  /// For each two groups, the int16 that multiply their sums of activations.
  Words offset_pairs[span_groups<L> / 2];
  Floats scale;
  Floats offset;

  PACKMUL_INLINE void open(const std::uint8_t* __restrict span, int /*steps*/) {
    bytes = span;
    constexpr bool has_offsets = L.offset == Offset::Subtracted;
    constexpr std::uint32_t minus_zero = (-L.sub_zero & 0xFFFF) * 0x10001U;
    scale = read_scale<L>(span, 0);
    offset =
        has_offsets ? read_half_line(span + half_line_bytes) * -1.0F : scale * float{-dot_zero<L>};
    PACKMUL_UNROLL
    for (int first = 0; first < span_groups<L>; first += 4) {
      const Words subs = read_subs<L>(span, first);
      const Words offsets = has_offsets ? read_subs<L>(span, span_groups<L> + first) : subs;
      PACKMUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (scales_in_ints<L>) {
          factors[first + i] = each<add_shorts>(each<shorts_of>(subs, i, i), splat(minus_zero));
        } else {
          factors[first + i] = each<to_floats>(each<byte_of>(subs, i) - std::uint32_t{L.sub_zero});
        }
        if (i % 2 == 1) continue;
#if PACKMUL_HAS_NEON
        constexpr auto& two_bytes = shorts_apart;
#else
        constexpr auto& two_bytes = shorts_of;
#endif
        offset_pairs[(first + i) / 2] =
            each<add_shorts>(each<two_bytes>(offsets, i, i + 1), splat(minus_zero));
      }
    }
  }
};

// A source of codes has a number of `tiles`. Its `begin` gives a step of one, whose `quad`s are
// then taken in order.

/// Reads codes as a tile holds them.
template <Layout L, bool Streams>
struct PackedCodes {
  static constexpr int tiles = Streams ? stream_tiles : 1;

  struct Step {
    const std::uint8_t* lines;

    [[nodiscard]] PACKMUL_INLINE Words quad(int index) const {
      return read_dot_codes<L>(lines, index);
    }
  };

  PACKMUL_INLINE static Step begin(const std::uint8_t* span, int step) {
    prefetch_step<L, Streams>(span, step);
    const std::uint8_t* lines = step_at<L>(span, step);
    if (Streams) forget(lines);
    return {lines};
  }
};

/// Reads the codes of one tile that were unpacked to a byte each.
struct UnpackedCodes {
  static constexpr int tiles = 1;
  const Words* quads;

  [[nodiscard]] PACKMUL_INLINE UnpackedCodes begin(const std::uint8_t* /*span*/, int step) const {
    return {quads + step * step_quads};
  }
  [[nodiscard]] PACKMUL_INLINE Words quad(int index) const { return quads[index]; }
};

/// The dot products of one group of a step: int32, or pairs of int16 if `sums_in_shorts`.
template <Layout L, int Rows>
PACKMUL_INLINE void dot_group(auto& lines, const std::int8_t* x_step, int step, int group,
                              const Int8Span* x, Words (&dots)[Rows]) {
  constexpr bool has_zero_point = rounding_for<L>().sums == CodeSums::ZeroPoint;
  PACKMUL_UNROLL
  for (int i = 0; i < group_quads<L>; ++i) {
    const int quad = group * group_quads<L> + i;
    Words weights = lines.quad(quad);
    pin_line(weights);
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const std::int8_t* four = x_step + row * sizeof(Int8Span) + 4 * quad;
      if constexpr (sums_in_shorts<L>) {
        const Words products = each<dot_byte_pairs>(weights, broadcast_word(four));
        dots[row] = i == 0 ? products : each<add_shorts>(dots[row], products);
      } else {
        if (i == 0) dots[row] = filled(has_zero_point ? broadcast_word(x[row].sums + step) : U32{});
        dots[row] = each<add_dot_four>(dots[row], weights, four);
      }
      pin_line(dots[row]);
    }
  }
}

/// Adds one group's dot products, scaled, to each row's sums over the span.
template <Layout L, int Rows>
PACKMUL_INLINE void add_group(const Words (&dots)[Rows], const OpenSpan<L>& span, int group,
                              const Int8Span* x, GroupSums<L>* sums) {
  constexpr CodeSums code_sums = rounding_for<L>().sums;
  GroupSums<L> factor;
  Floats offset;
  if constexpr (L.sub_bits > 0) {
    factor = span.factors[group];
  } else {
    const Affine affine = read_affine<L>(span.bytes, group);
    factor = affine.scale;
    offset = affine.offset;
  }
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) {
    Words dot = dots[row];
    if constexpr (scales_in_ints<L>) {
      sums[row] = sums[row] + each<dot_shorts>(dot, factor);
    } else {
      if constexpr (sums_in_shorts<L>) {
        dot = each<dot_shorts>(dot, splat(0x10001U));
        if constexpr (code_sums == CodeSums::ZeroPoint)
          dot = dot + broadcast_word(x[row].sums + group);
      }
      if constexpr (code_sums == CodeSums::Groups && L.sub_bits == 0) {
        const std::uint32_t minus_zero = (-dot_zero<L> & 0xFFFFU) << (group % 2 * 16);
        dot = dot + dot_shorts(broadcast_word(x[row].sums + group / 2), splat(minus_zero));
      }
      Floats sum = each<multiply_add>(each<to_floats>(dot), factor, sums[row]);
      if constexpr (code_sums == CodeSums::Floats) {
        sum = each<multiply_add>(offset, splat(read<float>(x[row].sums + group)), sum);
      }
      sums[row] = sum;
    }
  }
}

/// Both of the above, for codes so large that a group's int16 sums are widened several times.
template <Layout L, int Rows>
PACKMUL_INLINE void add_group_in_runs(auto& lines, const std::int8_t* x_step, int group,
                                      const Words& factor, Words* sums) {
  constexpr int run = quads_in_a_short<L>;
  // A copy stays in registers, where the compiler cannot keep what bytes might alias.
  Words totals[Rows];
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) totals[row] = sums[row];
  PACKMUL_UNROLL
  for (int first = group * group_quads<L>; first < (group + 1) * group_quads<L>; first += run) {
    Words weights[run];
    PACKMUL_UNROLL
    for (int i = 0; i < run; ++i) {
      weights[i] = lines.quad(first + i);
      pin_line(weights[i]);
    }
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const std::int8_t* fours = x_step + row * sizeof(Int8Span) + 4 * first;
      Words dot = each<dot_byte_pairs>(weights[0], broadcast_word(fours));
      if constexpr (run == 2) {
        dot = each<add_shorts>(dot, each<dot_byte_pairs>(weights[1], broadcast_word(fours + 4)));
      }
      totals[row] = totals[row] + each<dot_shorts>(dot, factor);
      pin_line(totals[row]);
    }
  }
  PACKMUL_UNROLL
  for (int row = 0; row < Rows; ++row) sums[row] = totals[row];
}

/// Applies what a whole span shares.
template <Layout L>
PACKMUL_INLINE Floats close_span(const GroupSums<L>& sums, const OpenSpan<L>& scales,
                                 const Int8Span& x) {
  if constexpr (L.sub_bits > 0) {
    Words offsets{};
    PACKMUL_UNROLL
    for (int pair = 0; pair < span_groups<L> / 2; ++pair) {
#if PACKMUL_HAS_NEON
      offsets = each<add_dot_apart>(offsets, scales.offset_pairs[pair], x.sums + pair);
      pin_line(offsets);
#else
      offsets =
          offsets + each<dot_shorts>(scales.offset_pairs[pair], broadcast_word(x.sums + pair));
#endif
    }
    const Floats shift = each<to_floats>(offsets) * scales.offset;
    if constexpr (scales_in_ints<L>) {
      return each<multiply_add>(each<to_floats>(sums), scales.scale, shift);
    } else {
      return each<multiply_add>(sums, scales.scale, shift);
    }
  } else {
    return sums;
  }
}

template <Layout L, int Rows, class Codes>
[[gnu::noinline]] void add_span(Codes codes, const OpenSpan<L>* spans, int steps, const Int8Span* x,
                                float* sums) {
  constexpr int tiles = Codes::tiles;
  GroupSums<L> span_sums[tiles][Rows];
  PACKMUL_UNROLL
  for (int i = 0; i < tiles * Rows; ++i) span_sums[i / Rows][i % Rows] = {};
  for (int step = 0; step < steps; ++step) {
#pragma GCC unroll 1
    for (int turn = 0; turn < tiles; ++turn) {
      const int tile = stream_in_turn(turn);
      auto lines = codes.begin(spans[tile].bytes, step);
      const auto* x_step = reinterpret_cast<const std::int8_t*>(x) + step * step_columns;
      if (tiles > 1) forget(x_step);
      PACKMUL_UNROLL
      for (int group = 0; group < step_groups<L>; ++group) {
        const int in_span = step * step_groups<L> + group;
        if constexpr (scales_in_ints<L> && !sums_in_shorts<L>) {
          add_group_in_runs<L, Rows>(lines, x_step, group, spans[tile].factors[in_span],
                                     span_sums[tile]);
        } else {
          Words dots[Rows];
          dot_group<L>(lines, x_step, step, group, x, dots);
          add_group<L>(dots, spans[tile], in_span, x, span_sums[tile]);
        }
      }
    }
  }
#pragma GCC unroll 1
  for (int tile = 0; tile < tiles; ++tile) {
    if (tiles > 1) forget(x);
    PACKMUL_UNROLL
    for (int row = 0; row < Rows; ++row) {
      add_product(sums + row * task_outputs + tile * tile_rows,
                  close_span<L>(span_sums[tile][row], spans[tile], x[row]), splat(x[row].scale));
    }
  }
}

}  // namespace packmul::PACKMUL_ISA
