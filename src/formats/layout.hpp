#pragma once

#include <array>
#include <cstdint>

namespace packmul {

enum class Family : std::uint8_t {
  Codes,      // small unsigned codes times group scales
  BaseThree,  // as Codes, with five codes of 0 to 2 in a byte
  Codebook,   // as Codes, with one index into a codebook for each few codes
  Float16,    // IEEE half-precision numbers
  BFloat16,   // the top half of a float32
  Float32,
};

enum class Scale : std::uint8_t {
  Half,        // a float16 for each block
  PowerOfTwo,  // a byte e for each group: 2^(e - 127)
  Float8,      // an unsigned E4M3 for each group; 0x7F is zero
  Row,         // a float32 for each row, which kernels leave to the driver
  Grouped,     // in the tile's head, of a type and for groups that the format's options set
};

/// What the codes of a grouped format stand for. formats/levels.hpp has the numbers.
enum class Element : std::uint8_t {
  Integers,
  Nf4,
  BnbFp4,
  E4M3,  // in 6 bits, E2M3
  E5M2,  // in 6 bits, E3M2
};

enum class Offset : std::uint8_t {
  None,
  Added,       // + block offset
  Subtracted,  // - block offset * sub-offset of the group
};

enum class Codebook : std::uint8_t { Iq1, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S };

/// A flag adds 8 to a code from a codebook, which picks the other half of the table of levels.
enum class Flags : std::uint8_t {
  EachValue,
  SevenOfEight,  // the eighth makes the number of set flags even
  EachEight,
  EachGroup,
};

struct CodebookLayout {
  Codebook book = Codebook::Iq1;
  int index_bits = 0;
  int entry_values = 0;
  Flags flags = Flags::EachValue;
};

/// The arithmetic of a format, apart from where its public bytes keep each number.
/// Tiles, kernels and quantizers know formats by this alone. Codes decode, in float32, as
///
///   level = has_table ? table[code] : code * level_step - code_zero
///   value = scale / scale_divisor * (sub_scale - sub_zero) * level, then the offset
///
/// Without sub-scales (`sub_bits == 0`) that factor is absent. With a codebook it is
/// `2 * sub_scale + 1`.
struct Layout {
  Family family = Family::Codes;
  int block = 32;  // values in a public block
  int group = 32;  // values that share all scales
  int code_bits = 0;
  int code_zero = 0;
  int code_count = 0;  // 0 for as many as the bits hold
  int level_step = 1;
  Scale scale = Scale::Half;
  int scale_divisor = 1;
  int sub_bits = 0;  // of sub-scales and of sub-offsets
  int sub_zero = 0;
  Offset offset = Offset::None;
  bool has_table = false;
  std::array<std::int8_t, 16> table{};
  CodebookLayout codebook{};
  Element element = Element::Integers;

  constexpr int top_code() const { return (code_count > 0 ? code_count : 1 << code_bits) - 1; }
};

consteval bool holds_floats(const Layout& layout) { return layout.block == 1; }

constexpr bool holds_small_floats(const Layout& layout) { return layout.element >= Element::E4M3; }

/// Groups of grouped formats are multiples of this.
inline constexpr int least_group = 16;
inline constexpr int square_block = 128;
inline constexpr float mxint8_unit = 1.0F / 64;

inline constexpr int max_block = 256;
inline constexpr int max_groups = 16;

/// The levels that quantizers use, by code. Others take tq2_0 for ternary, though it has a fourth.
constexpr int level_count(const Layout& layout) {
  const bool is_ternary = layout.code_bits == 2 && layout.group == max_block;
  return is_ternary ? 3 : layout.top_code() + 1;
}

constexpr int level_at(const Layout& layout, int code) {
  return layout.has_table ? layout.table[code] : code * layout.level_step - layout.code_zero;
}

/// One block of codes with every number in a field of its own. Public bytes, tiles and quantizers
/// all convert to and from this.
struct Block {
  std::uint16_t scale = 0;   // float16 bits
  std::uint16_t offset = 0;  // float16 bits
  /// The sub-scale or one-byte scale of each group, then the sub-offset of each group.
  std::array<std::uint8_t, 2 * max_groups> subs{};
  std::array<std::uint8_t, max_block> codes{};
};

/// The same for `Family::Codebook`.
struct CodebookBlock {
  std::array<std::uint8_t, 4> scale_nibbles{};  // of a float16, lowest first
  std::array<std::uint8_t, max_groups> subs{};
  std::array<std::uint8_t, max_block / 4> low_indices{};  // 8 bits
  std::array<std::uint8_t, max_block / 4> high_indices{};
  /// The stored flags of each eight values, or of each group.
  std::array<std::uint8_t, max_block / 8> flags{};
};

}  // namespace packmul
