#pragma once

#include <array>
#include <cstdint>

namespace packmul {

enum class Family : std::uint8_t {
  Codes,     // small unsigned codes times group scales
  Float16,   // IEEE half-precision numbers
  BFloat16,  // the top half of a float32
};

enum class Offset : std::uint8_t {
  None,
  Added,       // + block offset
  Subtracted,  // - block offset * sub-offset of the group
};

/// The arithmetic of a format, apart from where its public bytes keep each number.
/// Tiles, kernels and quantizers know formats by this alone. For `Family::Codes`, in float32:
///
///   level = has_table ? table[code] : code - code_zero
///   value = scale * (sub_scale - sub_zero) * level, then the offset
///
/// Without sub-scales (`sub_bits == 0`) the middle factor is absent and a block is one group.
struct Layout {
  Family family = Family::Codes;
  int block = 32;  // values that share a float16 scale
  int group = 32;  // values that share a sub-scale
  int code_bits = 0;
  int code_zero = 0;
  int sub_bits = 0;  // of sub-scales and of sub-offsets
  int sub_zero = 0;
  Offset offset = Offset::None;
  bool has_table = false;
  std::array<std::int8_t, 16> table{};  // ascending
};

inline constexpr int max_block = 256;
inline constexpr int max_groups = 16;

/// One block of a `Family::Codes` format with every number in a field of its own. Public bytes,
/// tiles and quantizers all convert to and from this.
struct Block {
  std::uint16_t scale = 0;   // float16 bits
  std::uint16_t offset = 0;  // float16 bits
  /// The sub-scale of each group, then the sub-offset of each group.
  std::array<std::uint8_t, 2 * max_groups> subs{};
  std::array<std::uint8_t, max_block> codes{};
};

}  // namespace packmul
