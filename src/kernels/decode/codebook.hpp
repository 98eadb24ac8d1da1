#pragma once

// From a codebook format's indices and flags to quads of codes.

#include "kernels/decode/codes.hpp"
#include "tiles/codebook_entries.hpp"

namespace packmul::PACKMUL_ISA {

/// Entries of two quads have 2-bit codes. With the flag right above them, bit 3 of each nibble is
/// clear, and `look_up` needs no mask.
template <Layout L>
inline constexpr CodeTable short_code_table = [] {
  CodeTable table{};
  for (int i = 0; i < vector_bytes; ++i)
    table.codes[i] = L.table[i % 4 + i % 8 / 4 * 8] + zero_code<L>;
  return table;
}();

/// One or two consecutive entries of each row.
template <int Count>
struct Found {
  Words entries[Count];
};

template <int Lane>
PACKMUL_INLINE FourU32 with_word(FourU32 four, std::uint32_t word) {
  four[Lane] = word;
  pin(four);
  return four;
}

/// `indices_of(row)` points to `Count` indices. Plain loads beat the gather instruction on AMD's
/// processors and on Intel's patched ones. They are the limit, so one load fetches two indices.
template <class Index, int Count, class IndicesOf>
PACKMUL_INLINE Found<Count> look_up_entries(const std::uint32_t* table, IndicesOf indices_of) {
  using Pair = std::conditional_t<sizeof(Index) == 1, std::uint16_t, std::uint32_t>;
  using Indices = std::conditional_t<Count == 2, Pair, Index>;
  Found<Count> found;
  PACKMUL_UNROLL
  for (int part = 0; part < line_parts; ++part) {
    FourU32 fours[2][lanes / 4];
    PACKMUL_UNROLL
    for (int four = 0; four < lanes / 4; ++four) {
      // Named values and constant lanes, or the compiler builds them in memory.
      FourU32 first{};
      FourU32 second{};
      const auto add_row = [&]<int Lane>() PACKMUL_INLINE_LAMBDA {
        auto indices = std::uint32_t{read<Indices>(indices_of(part * lanes + 4 * four + Lane))};
        if (Count == 2) forget(indices);
        first = with_word<Lane>(first, table[static_cast<Index>(indices)]);
        if (Count == 2) second = with_word<Lane>(second, table[indices >> (8 * sizeof(Index))]);
      };
      add_row.template operator()<0>();
      add_row.template operator()<1>();
      add_row.template operator()<2>();
      add_row.template operator()<3>();
      fours[0][four] = first;
      fours[1][four] = second;
    }
    PACKMUL_UNROLL
    for (int i = 0; i < Count; ++i) found.entries[i].part[part] = join(fours[i]);
  }
  return found;
}

/// A step's flags, and in `subs` the sub-scale of each group, as stored. A flag for a group or an
/// eight is bits 2 and 6 of each byte, or of that eight's byte.
template <Layout L>
PACKMUL_INLINE Words read_flags(const std::uint8_t* __restrict record, int step,
                                Words (&subs)[step_groups<L>]) {
  constexpr Flags kind = L.codebook.flags;
  const auto read_sub = [=](int index) PACKMUL_INLINE_LAMBDA {
    return each<byte_of>(read_subs<L>(record, index), index % 4);
  };
  Words flags{};
  if constexpr (has_flag_lines(L))
    flags = read_line<U32>(step_at<L>(record, step) + index_quads(L) * line_bytes);
  if constexpr (kind == Flags::SevenOfEight) {
    Words folded = flags ^ (flags >> 16);
    folded = folded ^ (folded >> 8);
    subs[0] = (folded ^ (folded >> 4)) & 15U;
    if constexpr (step_groups<L> == 2) subs[1] = read_sub(step);
    return flags ^ subs[0];
  }
  PACKMUL_UNROLL
  for (int i = 0; i < step_groups<L>; ++i) subs[i] = read_sub(step * step_groups<L> + i);
  if constexpr (kind == Flags::EachGroup) {
    flags = each<pick_bytes>((subs[0] >> 1) & 4U, 0U);
    subs[0] = subs[0] & 7U;
  } else if constexpr (kind == Flags::EachEight) {
    flags = read_quad<1, span_steps>(record + geometry<L>.flags_at, step) << 2;
  }
  return has_flag_lines(L) ? flags : flags | (flags << 4);
}

/// The bits above the low byte of the indices in one of a span's lines of them.
template <Layout L>
PACKMUL_INLINE Words read_high_indices(const std::uint8_t* record, int line) {
  return read_quad<L.codebook.index_bits - 8, span_steps * index_quads(L)>(
      record + geometry<L>.high_indices_at, line);
}

/// One step of one tile, made ready for look-ups in memory.
template <Layout L>
class CodebookStep {
 public:
  static constexpr int entry_quads = L.codebook.entry_values / 4;

  /// Also gives the sub-scale of each group, as stored.
  PACKMUL_INLINE void open(const std::uint8_t* __restrict record, int step,
                           Words (&subs)[step_groups<L>]) {
    const std::uint8_t* lines = step_at<L>(record, step);
    if constexpr (high_bits > 0) {
      join_indices(record, lines, step);
    } else {
      indices_ = lines;
    }
    flags_ = read_flags<L>(record, step, subs);
  }

  /// Its entries are looked up only as they are read.
  PACKMUL_INLINE static void look_up_span(const std::uint8_t* /*record*/, CodebookStep* /*steps*/) {
  }

  /// The entry that holds a quad, and the next if `Count` is 2.
  template <int Count>
  [[nodiscard]] PACKMUL_INLINE Found<Count> entries_from(unsigned quad) const {
    const unsigned entry = quad / entry_quads;
    const std::uint32_t* table = codebook_entries<L.codebook>.words;
    if constexpr (high_bits > 0) {
      const auto* lines =
          reinterpret_cast<const std::uint8_t*>(&indices_[entry / 4 * 2]) + entry % 4 * 2;
      return look_up_entries<std::uint16_t, Count>(table, [=](int row) {
        return lines + row % 4 / 2 * line_bytes + row / 4 * 16 + row % 2 * 8;
      });
    } else {
      const std::uint8_t* line = indices_ + entry / 4 * line_bytes + entry % 4;
      return look_up_entries<std::uint8_t, Count>(table, [=](int row) { return line + 4 * row; });
    }
  }

  /// As `read_codes` gives them, from the entry that holds the quad.
  [[nodiscard]] PACKMUL_INLINE Words codes(const Words& entry, int quad) const {
    const int eight = quad / 2;
    if constexpr (entry_quads == 1) {
      const Words moved = quad % 2 == 0 ? flags_ << (3 - eight) : flags_ >> (1 + eight);
      return to_levels<L>(entry | (moved & (8 * each_byte)));
    } else {
      Words both = flags_;
      if constexpr (flags == Flags::EachEight) both = each<pick_bytes>(flags_, eight * each_byte);
      if constexpr (has_flag_lines(L)) {
        both = (eight == 3 ? flags_ >> 1 : flags_ << (2 - eight)) & (0x44 * each_byte);
      }
      return each<look_up>(read<U32>(short_code_table<L>.codes),
                           each<nibble_indices>(entry | both, quad % 2));
    }
  }

  /// Takes the quads in order.
  class Reader {
   public:
    PACKMUL_INLINE explicit Reader(const CodebookStep& step) : step_(step) {}

    PACKMUL_INLINE Words quad(int index) {
      if (index % (2 * entry_quads) == 0) pair_ = step_.template entries_from<2>(index);
      return step_.codes(pair_.entries[index / entry_quads % 2], index);
    }

   private:
    const CodebookStep& step_;
    Found<2> pair_;
  };

 private:
  static constexpr Flags flags = L.codebook.flags;
  static constexpr int high_bits = L.codebook.index_bits - 8;

  PACKMUL_INLINE void join_indices(const std::uint8_t* record, const std::uint8_t* lines,
                                   int step) {
    PACKMUL_UNROLL
    for (int i = 0; i < index_quads(L); ++i) {
      const Words low = read_line<U32>(lines + i * line_bytes);
      const Words high = read_high_indices<L>(record, step * index_quads(L) + i);
      indices_[2 * i] = each<pair_bytes<false>>(low, high);
      indices_[2 * i + 1] = each<pair_bytes<true>>(low, high);
    }
  }

  Words flags_;
  /// 16-bit indices as `pair_bytes` leaves them, or the tile's own lines of 8-bit ones.
  std::conditional_t<(high_bits > 0), Words[2 * index_quads(L)], const std::uint8_t*> indices_;
};

}  // namespace packmul::PACKMUL_ISA
