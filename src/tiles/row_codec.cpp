#include "tiles/row_codec.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "formats/block_codec.hpp"
#include "quantize/quantizer.hpp"
#include "tiles/geometry.hpp"

namespace packmul {
namespace {

static_assert(std::endian::native == std::endian::little);

using Index = RowCodec::Index;

template <class T>
T read(const std::uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(std::uint8_t* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <int Bits, int Quads>
void put_quads(const std::uint8_t* numbers, std::uint8_t* words) {
  constexpr auto& places = packing<Bits, Quads>;
  std::array<std::uint32_t, Packing<Bits, Quads>::lines> packed{};
#pragma GCC unroll 8
  for (int quad = 0; quad < Quads; ++quad) {
    const auto four = read<std::uint32_t>(numbers + 4 * quad);
#pragma GCC unroll 3
    for (const Piece& piece : places.pieces[quad]) {
      packed[piece.line] |= (four & (piece.mask * each_byte)) << piece.shift;
    }
  }
  for (std::size_t line = 0; line < packed.size(); ++line) {
    write(words + line * line_bytes, packed[line]);
  }
}

template <int Bits, int Quads>
void get_quads(const std::uint8_t* words, std::uint8_t* __restrict numbers) {
  constexpr auto& places = packing<Bits, Quads>;
#pragma GCC unroll 8
  for (int quad = 0; quad < Quads; ++quad) {
    std::uint32_t four = 0;
#pragma GCC unroll 3
    for (const Piece& piece : places.pieces[quad]) {
      const auto word = read<std::uint32_t>(words + piece.line * line_bytes);
      four |= (word >> piece.shift) & (piece.mask * each_byte);
    }
    write(numbers + 4 * quad, four);
  }
}

template <std::size_t Format>
struct CodeRows {
  static constexpr const FormatSpec& spec = format_specs[Format];
  static constexpr Layout layout = spec.layout;
  static constexpr Geometry place = geometry<layout>;

  static void put(const Block& block, std::uint8_t* tile, int lane, Index column) {
    std::uint8_t* record = tile + column / layout.block * place.record_bytes;
    write(record + 2 * lane, block.scale);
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

  static void get(const std::uint8_t* tile, int lane, Index column, Block& block) {
    const std::uint8_t* record = tile + column / layout.block * place.record_bytes;
    block.scale = read<std::uint16_t>(record + 2 * lane);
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

  static void pack(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin,
                   Index end) {
    Block block;
    for (Index column = begin; column < end; column += layout.block, bytes += spec.block_bytes) {
      read_block<Format>(bytes, block);
      put(block, tile, lane, column);
    }
  }

  static void unpack(const std::uint8_t* tile, int lane, Index begin, Index end,
                     std::uint8_t* bytes) {
    Block block;
    for (Index column = begin; column < end; column += layout.block, bytes += spec.block_bytes) {
      get(tile, lane, column, block);
      write_block<Format>(block, bytes);
    }
  }

  static bool encode(const float* values, std::uint8_t* tile, int lane, Index begin, Index end) {
    Block block;
    for (Index column = begin; column < end; column += layout.block) {
      if (!quantize_block(spec, values + (column - begin), block)) return false;
      put(block, tile, lane, column);
    }
    return true;
  }

  static void decode(const std::uint8_t* tile, int lane, Index begin, Index end, float* values) {
    Block block;
    for (Index column = begin; column < end; column += layout.block) {
      get(tile, lane, column, block);
      decode_block<layout>(block, values + (column - begin));
    }
  }
};

/// A float16 column is half a line, ready to convert. bfloat16 columns pair up in a line, ready for
/// the bfloat16 dot product.
template <Family F>
struct FloatRows {
  static Index place(int lane, Index column) {
    if (F == Family::Float16) return column * half_line_bytes + 2 * lane;
    return (column >> 1) * line_bytes + 4 * lane + 2 * (column & 1);
  }

  static float widen(std::uint16_t bits) {
    return F == Family::Float16 ? half_to_float(bits) : bfloat_to_float(bits);
  }

  static void pack(const std::uint8_t* bytes, std::uint8_t* tile, int lane, Index begin,
                   Index end) {
    for (Index column = begin; column < end; ++column, bytes += 2) {
      std::memcpy(tile + place(lane, column), bytes, 2);
    }
  }

  static void unpack(const std::uint8_t* tile, int lane, Index begin, Index end,
                     std::uint8_t* bytes) {
    for (Index column = begin; column < end; ++column, bytes += 2) {
      std::memcpy(bytes, tile + place(lane, column), 2);
    }
  }

  static bool encode(const float* values, std::uint8_t* tile, int lane, Index begin, Index end) {
    for (Index column = begin; column < end; ++column, ++values) {
      const auto bits = F == Family::Float16 ? float_to_half(*values) : float_to_bfloat(*values);
      if (std::isinf(widen(bits))) return false;
      write(tile + place(lane, column), bits);
    }
    return true;
  }

  static void decode(const std::uint8_t* tile, int lane, Index begin, Index end, float* values) {
    for (Index column = begin; column < end; ++column) {
      *values++ = widen(read<std::uint16_t>(tile + place(lane, column)));
    }
  }
};

constexpr auto codecs = for_each_format([]<std::size_t Format>() {
  constexpr Layout layout = format_specs[Format].layout;
  using Rows = std::conditional_t<layout.family == Family::Codes, CodeRows<Format>,
                                  FloatRows<layout.family>>;
  return RowCodec{geometry<layout>.record_columns,
                  geometry<layout>.record_bytes,
                  Rows::pack,
                  Rows::unpack,
                  Rows::encode,
                  Rows::decode};
});

}  // namespace

const RowCodec& row_codec(Format format) noexcept { return codecs[format.index()]; }

}  // namespace packmul
