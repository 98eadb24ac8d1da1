#pragma once

// One row's block in a record, for formats that store each code.

#include "formats/block_codec.hpp"
#include "tiles/row_words.hpp"

namespace packmul::rows {

template <std::size_t Format>
struct CodeRecords {
  using Numbers = Block;
  static constexpr Layout layout = format_specs[Format].layout;
  static constexpr RecordGeometry place = geometry<layout>;
  static constexpr Field codes = format_specs[Format].fields[0];
  static constexpr int byte_scales = layout.scale == Scale::Half ? 0 : layout.block / layout.group;

  static void put(const Block& block, std::uint8_t* __restrict record, int lane) {
    if (layout.scale == Scale::Half) write(record + 2 * lane, block.scale);
    for (int i = 0; i < byte_scales; ++i) record[i * tile_rows + lane] = block.subs[i];
    if (layout.offset != Offset::None) write(record + half_line_bytes + 2 * lane, block.offset);
    if constexpr (place.sub_quads > 0) {
      put_quads<place.sub_bits, place.sub_quads>(block.subs.data(),
                                                 record + place.subs_at + 4 * lane);
    }
    for (int step = 0; step < layout.block / step_columns; ++step) {
      put_quads<layout.code_bits, step_quads>(
          &block.codes[step * step_columns],
          record + place.steps_at + step * place.step_bytes + 4 * lane);
    }
  }

  static void get(const std::uint8_t* __restrict record, int lane, Block& block) {
    if (layout.scale == Scale::Half) block.scale = read<std::uint16_t>(record + 2 * lane);
    for (int i = 0; i < byte_scales; ++i) block.subs[i] = record[i * tile_rows + lane];
    if (layout.offset != Offset::None) {
      block.offset = read<std::uint16_t>(record + half_line_bytes + 2 * lane);
    }
    if constexpr (place.sub_quads > 0) {
      get_quads<place.sub_bits, place.sub_quads>(record + place.subs_at + 4 * lane,
                                                 block.subs.data());
    }
    for (int step = 0; step < layout.block / step_columns; ++step) {
      get_quads<layout.code_bits, step_quads>(
          record + place.steps_at + step * place.step_bytes + 4 * lane,
          &block.codes[step * step_columns]);
    }
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* record, int lane, Block& block) {
    if constexpr (Neighbours<codes>::applies) {
      pack_neighbours(bytes, record, lane);
    } else {
      read_block<Format>(bytes, block);
      put(block, record, lane);
    }
  }

  /// Codes this short pay most for a trip through a Block. Four public bytes are a word of the
  /// tile.
  static void pack_neighbours(const std::uint8_t* __restrict bytes, std::uint8_t* __restrict record,
                              int lane) {
    static constexpr auto spread = [] {
      std::array<std::uint32_t, 256> words{};
      for (unsigned byte = 0; byte < words.size(); ++byte) {
        for (int i = 0; i < 8 / codes.width; ++i) {
          words[byte] |= (byte >> (i * codes.width) & layout.top_code()) << (i % 4 * 8 + i / 4);
        }
      }
      return words;
    }();
    std::memcpy(record + 2 * lane, bytes + format_specs[Format].scale_byte, 2);
    for (int line = 0; line < layout.block * codes.width / 32; ++line) {
      std::uint32_t word = 0;
      for (int i = 0; i < 4; ++i) word |= spread[bytes[codes.byte + 4 * line + i]] << (2 * i);
      write(record + place.steps_at + line * line_bytes + 4 * lane, word);
    }
  }

  static void unpack(const std::uint8_t* record, int lane, std::uint8_t* bytes, Block& block) {
    get(record, lane, block);
    write_block<Format>(block, bytes);
  }
};

/// Keeps the public bytes: 13 of the 256 repeat another's digits, and must come back unchanged.
struct BaseThreeRecords {
  using Numbers = Block;
  static constexpr int quads = base_three_bytes / 4;

  static void put(const Block& block, std::uint8_t* record, int lane) {
    write(record + 2 * lane, block.scale);
    put_quads<8, quads>(write_digits(block.codes.data()).data(),
                        record + half_line_bytes + 4 * lane);
  }

  static void get(const std::uint8_t* record, int lane, Block& block) {
    block.scale = read<std::uint16_t>(record + 2 * lane);
    BaseThreeBytes bytes;
    get_quads<8, quads>(record + half_line_bytes + 4 * lane, bytes.data());
    read_digits(bytes, block.codes.data());
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* record, int lane, Block& /*unused*/) {
    std::memcpy(record + 2 * lane, bytes + spec::tq1_0.scale_byte, 2);
    put_quads<8, quads>(bytes, record + half_line_bytes + 4 * lane);
  }

  static void unpack(const std::uint8_t* record, int lane, std::uint8_t* bytes, Block& /*unused*/) {
    std::memcpy(bytes + spec::tq1_0.scale_byte, record + 2 * lane, 2);
    get_quads<8, quads>(record + half_line_bytes + 4 * lane, bytes);
  }
};

}  // namespace packmul::rows
