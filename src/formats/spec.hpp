#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "formats/layout.hpp"
#include "packmul/format.hpp"

namespace packmul {

enum class Part : std::uint8_t { Codes, Subs };

/// Where a public block keeps `width` bits of each of `count` numbers. The fields fill the low bits
/// of `stripe` consecutive bytes, then the next bits of the same bytes, then the next stripe.
struct Field {
  Part part = Part::Codes;
  int first = 0;  // index of the first number
  int count = 0;
  int byte = 0;
  int bit = 0;  // of the first field in its byte
  int width = 0;
  int stripe = 1;
  int shift = 0;  // of the field in its number
  int flip = 0;   // XORed in, to turn two's complement into an unsigned number with a zero
};

enum class Member : std::uint8_t { Scale, Subs, LowIndices, HighIndices, Flags };

/// Where a public block keeps one member of a CodebookBlock. Its numbers lie side by side in runs,
/// lowest bits first, and a run starts `stride` bits after the last.
struct BitField {
  Member part = Member::Scale;
  int count = 0;
  int byte = 0;
  int bit = 0;
  int width = 0;
  int run = 1;
  int stride = 0;  // 0 for no gap

  constexpr int run_stride() const { return stride > 0 ? stride : run * width; }
};

/// How a quantizer chooses scales, unless it is given the columns' importance.
enum class Fit : std::uint8_t {
  Extreme,       // the value of largest magnitude gets the lowest code
  Magnitude,     // the largest magnitude gets the highest level
  Range,         // the smallest and largest values get the lowest and highest codes
  Signs,         // the scale is the mean magnitude
  Exponent,      // the largest magnitude's exponent sets a power of two
  Float8Scales,  // least squared error among the scales that a byte can hold
  Search,        // least squared error
};

/// A format is data: its arithmetic, and the place of each number in its public bytes.
struct FormatSpec {
  std::string_view name;
  int block_bytes = 0;
  Layout layout;
  Fit fit = Fit::Search;
  bool is_sparse = false;
  int scale_byte = 0;
  int offset_byte = 0;
  std::array<Field, 8> fields{};         // unused ones have a count of 0
  std::array<BitField, 5> bit_fields{};  // instead, for a codebook
  Grouping groups{};                     // the defaults of a grouped format
};

}  // namespace packmul
