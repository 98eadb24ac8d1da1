#pragma once

// One row's block in a record, for codebook formats. tiles/geometry.hpp describes the record.

#include "formats/codebook_codec.hpp"
#include "tiles/row_words.hpp"

namespace packmul::rows {

/// The flags of an eight, each as the lowest bit of its nibble in a line of flags.
inline constexpr auto spread_flags = [] {
  std::array<std::uint32_t, 256> words{};
  for (unsigned flags = 0; flags < words.size(); ++flags) {
    for (int i = 0; i < 8; ++i) words[flags] |= (flags >> i & 1) << (i % 4 * 8 + i / 4 * 4);
  }
  return words;
}();

inline constexpr auto spread_with_parity = [] {
  std::array<std::uint32_t, 128> words{};
  for (unsigned seven = 0; seven < words.size(); ++seven) {
    words[seven] = spread_flags[with_parity(seven)];
  }
  return words;
}();

inline std::uint8_t gather_flags(std::uint32_t word) {
  word &= 0x11111111U;
  return static_cast<std::uint8_t>(word | word >> 7 | word >> 14 | word >> 21);
}

template <std::size_t Format>
struct CodebookRecords {
  using Numbers = CodebookBlock;
  static constexpr Layout layout = format_specs[Format].layout;
  static constexpr Geometry place = geometry<layout>;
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
    for (int step = 0; step < steps; ++step) {
      std::uint8_t* lines = words + place.steps_at + step * place.step_bytes;
      put_quads<8, quads>(&block.low_indices[4 * quads * step], lines);
      if constexpr (has_flag_lines(layout)) {
        const std::uint32_t* spread = hides_subs ? spread_with_parity.data() : spread_flags.data();
        std::uint32_t word = hides_subs ? block.subs[step * step_groups] : 0;
        for (int i = 0; i < 4; ++i) word ^= spread[block.flags[4 * step + i]] << i;
        write(lines + quads * line_bytes, word);
      }
    }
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
      std::uint32_t folded = word ^ word >> 16;
      folded ^= folded >> 8;
      block.subs[step * step_groups] = (folded ^ folded >> 4) & 15;
      word ^= block.subs[step * step_groups];
    }
    for (int i = 0; i < 4; ++i) {
      block.flags[4 * step + i] = gather_flags(word >> i) & (hides_subs ? 0x7F : 0xFF);
    }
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
