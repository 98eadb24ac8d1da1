#pragma once

// One row's block in a record, for codebook formats. tiles/geometry.hpp describes the record.

#include "formats/codebook_codec.hpp"
#include "tiles/row_words.hpp"

namespace packmul::rows {

/// From a byte of flags for each eight to a word of a line of flags, and back: the two bits that
/// number an eight change places with the two that number a value within its quad.
inline std::uint32_t transpose_flags(std::uint32_t word) {
  const std::uint32_t near = (word ^ word >> 7) & 0x00AA00AAU;
  word ^= near ^ near << 7;
  const std::uint32_t far = (word ^ word >> 14) & 0x0000CCCCU;
  return word ^ far ^ far << 14;
}

inline std::uint32_t xor_of_nibbles(std::uint32_t word) {
  word ^= word >> 16;
  word ^= word >> 8;
  return (word ^ word >> 4) & 15;
}

template <std::size_t Format>
struct CodebookRecords {
  using Numbers = CodebookBlock;
  static constexpr Layout layout = format_specs[Format].layout;
  static constexpr RecordGeometry place = geometry<layout>;
  static constexpr Flags flags = layout.codebook.flags;
  static constexpr int steps = layout.block / step_columns;
  static constexpr int quads = index_quads(layout);
  static constexpr int high_bits = layout.codebook.index_bits - 8;
  static constexpr int step_groups = step_columns / layout.group;
  static constexpr bool hides_subs = flags == Flags::SevenOfEight;

  using Subs = std::array<std::uint8_t, max_groups>;

  /// The group whose sub-scale is number `i` of those that no flags hide.
  static int group_of(int i) { return hides_subs ? 2 * i + 1 : i; }

  static void put(const CodebookBlock& block, std::uint8_t* __restrict record, int lane) {
    write(record + 2 * lane, scale_of(block));
    std::uint8_t* words = record + 4 * lane;
    if constexpr (place.sub_quads > 0) {
      Subs subs;
      for (int i = 0; i < 4 * place.sub_quads; ++i) {
        subs[i] = block.subs[group_of(i)] | (flags == Flags::EachGroup ? block.flags[i] << 3 : 0);
      }
      put_quads<4, place.sub_quads>(subs.data(), words + place.subs_at);
    }
    if constexpr (high_bits > 0) {
      put_quads<high_bits, steps * quads>(block.high_indices.data(), words + place.high_indices_at);
    }
    if constexpr (flags == Flags::EachEight) {
      put_quads<1, steps>(block.flags.data(), words + place.flags_at);
    }
    const auto flag_words = flag_words_of(block);
    for (int step = 0; step < steps; ++step) {
      std::uint8_t* lines = words + place.steps_at + step * place.step_bytes;
      put_quads<8, quads>(&block.low_indices[4 * quads * step], lines);
      if constexpr (has_flag_lines(layout)) {
        write(lines + quads * line_bytes,
              flag_words[step] ^ (hides_subs ? block.subs[step * step_groups] : 0));
      }
    }
  }

  static std::array<std::uint32_t, steps> flag_words_of(const CodebookBlock& block) {
    std::array<std::uint32_t, steps> words;
#pragma GCC unroll 1
    for (int step = 0; step < steps; ++step) {
      words[step] = transpose_flags(read<std::uint32_t>(&block.flags[4 * step]));
      if (hides_subs) words[step] |= xor_of_nibbles(words[step]) << 28;
    }
    return words;
  }

  static void get(const std::uint8_t* __restrict record, int lane, CodebookBlock& block) {
    const auto scale = read<std::uint16_t>(record + 2 * lane);
    for (int i = 0; i < 4; ++i) block.scale_nibbles[i] = scale >> (4 * i) & 15;
    const std::uint8_t* words = record + 4 * lane;
    if constexpr (place.sub_quads > 0) {
      Subs subs;
      get_quads<4, place.sub_quads>(words + place.subs_at, subs.data());
      for (int i = 0; i < 4 * place.sub_quads; ++i) {
        block.subs[group_of(i)] = subs[i] & ((1 << layout.sub_bits) - 1);
        if (flags == Flags::EachGroup) block.flags[i] = subs[i] >> 3;
      }
    }
    if constexpr (high_bits > 0) {
      get_quads<high_bits, steps * quads>(words + place.high_indices_at, block.high_indices.data());
    }
    if constexpr (flags == Flags::EachEight) {
      get_quads<1, steps>(words + place.flags_at, block.flags.data());
    }
    for (int step = 0; step < steps; ++step) {
      const std::uint8_t* lines = words + place.steps_at + step * place.step_bytes;
      get_quads<8, quads>(lines, &block.low_indices[4 * quads * step]);
      if constexpr (has_flag_lines(layout)) {
        get_flags(read<std::uint32_t>(lines + quads * line_bytes), step, block);
      }
    }
  }

  static void get_flags(std::uint32_t word, int step, CodebookBlock& block) {
    if constexpr (hides_subs) {
      block.subs[step * step_groups] = xor_of_nibbles(word);
      word = (word ^ block.subs[step * step_groups]) & 0x0FFFFFFFU;
    }
    write(&block.flags[4 * step], transpose_flags(word));
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* record, int lane, Numbers& block) {
    read_block<Format>(bytes, block);
    put(block, record, lane);
  }

  static void unpack(const std::uint8_t* record, int lane, std::uint8_t* bytes, Numbers& block) {
    get(record, lane, block);
    write_block<Format>(block, bytes);
  }
};

}  // namespace packmul::rows
