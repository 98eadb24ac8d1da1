#pragma once

// From a codebook format's indices and flags to quads of codes.

#include "formats/codebook_codec.hpp"
#include "kernels/decode.hpp"

namespace packmul::PACKMUL_ISA {

template <int Count>
struct Entries {
  std::uint32_t words[Count];
};

/// An entry's first quad is in the low nibbles of a word, and any second in the high ones.
template <CodebookLayout C>
alignas(line_bytes) inline constexpr auto codebook_entries = [] {
  Entries<(1 << C.index_bits)> entries{};
  for (int index = 0; index < 1 << C.index_bits; ++index) {
    for (int i = 0; i < C.entry_values; ++i) {
      entries.words[index] |= codebook_code<C>(index, i) << (i % 4 * 8 + i / 4 * 4);
    }
  }
  return entries;
}();

/// One step of one tile, made ready for look-ups.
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
    if constexpr (has_flag_lines(L)) flags_ = read_line<U32>(lines + index_quads(L) * line_bytes);
    if constexpr (flags == Flags::SevenOfEight) {
      Words folded = flags_ ^ (flags_ >> 16);
      folded = folded ^ (folded >> 8);
      subs[0] = (folded ^ (folded >> 4)) & 15U;
      flags_ = flags_ ^ subs[0];
      if constexpr (step_groups<L> == 2) subs[1] = read_sub(record, step);
    } else {
      PACKMUL_UNROLL
      for (int i = 0; i < step_groups<L>; ++i)
        subs[i] = read_sub(record, step * step_groups<L> + i);
    }
    if constexpr (flags == Flags::EachGroup) {
      flags_ = in_both_nibbles(each<pick_bytes>(subs[0] & 8U, 0U));
      subs[0] = subs[0] & 7U;
    } else if constexpr (flags == Flags::EachEight) {
      flags_ = in_both_nibbles(read_quad<1, span_steps>(record + place.flags_at, step) << 3);
    }
  }

  /// The entry that holds a quad. Its flags are in it already if it holds two.
  [[nodiscard]] PACKMUL_INLINE Words entry_of(int quad) const {
    const int entry = quad / entry_quads;
    const std::uint32_t* table = codebook_entries<L.codebook>.words;
    Words words;
    PACKMUL_UNROLL
    for (int i = 0; i < line_parts; ++i) {
      if constexpr (high_bits > 0) {
        const auto* line = reinterpret_cast<const std::uint8_t*>(&indices_[entry / 2].part[i]);
        words.part[i] = gather<std::uint16_t>(table, line + entry % 2 * 2);
      } else {
        const std::uint8_t* line = indices_ + entry / 4 * line_bytes + i * vector_bytes;
        words.part[i] = gather<std::uint8_t>(table, line + entry % 4);
      }
    }
    if constexpr (flags == Flags::EachGroup) {
      return words | flags_;
    } else if constexpr (flags == Flags::EachEight) {
      return words | each<pick_bytes>(flags_, entry * each_byte);
    } else if constexpr (entry_quads == 2) {
      return words | ((flags_ << (3 - entry)) & 0x88888888U);
    } else {
      return words;
    }
  }

  /// As `read_codes` gives them, from `entry_of(quad)`.
  [[nodiscard]] PACKMUL_INLINE Words codes(const Words& entry, int quad) const {
    if constexpr (entry_quads == 2) {
      return to_levels<L>((entry >> (quad % 2 * 4)) & (15 * each_byte));
    } else {
      const Words moved = quad % 2 == 0 ? flags_ << (3 - quad / 2) : flags_ >> (1 + quad / 2);
      return to_levels<L>(entry | (moved & (8 * each_byte)));
    }
  }

 private:
  static constexpr Geometry place = geometry<L>;
  static constexpr Flags flags = L.codebook.flags;
  static constexpr int high_bits = L.codebook.index_bits - 8;

  PACKMUL_INLINE static Words read_sub(const std::uint8_t* record, int index) {
    return each<byte_of>(read_subs<L>(record, index), index % 4);
  }

  PACKMUL_INLINE static Words in_both_nibbles(const Words& low) { return low | (low << 4); }

  PACKMUL_INLINE void join_indices(const std::uint8_t* record, const std::uint8_t* lines,
                                   int step) {
    PACKMUL_UNROLL
    for (int i = 0; i < index_quads(L); ++i) {
      const Words low = read_line<U32>(lines + i * line_bytes);
      const Words high = read_quad<high_bits, span_steps * index_quads(L)>(
          record + place.high_indices_at, step * index_quads(L) + i);
      indices_[2 * i] = each<shorts_of>(low, 0, 1) | each<pick_bytes>(high, 0x01800080U);
      indices_[2 * i + 1] = each<shorts_of>(low, 2, 3) | each<pick_bytes>(high, 0x03800280U);
    }
  }

  Words flags_;
  /// Lines of two 16-bit indices for each row, or the tile's own lines of four bytes.
  std::conditional_t<(high_bits > 0), Words[2 * index_quads(L)], const std::uint8_t*> indices_;
};

}  // namespace packmul::PACKMUL_ISA
