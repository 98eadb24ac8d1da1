#pragma once

// From lines of base-3 digits to quads of codes. formats/base_three.hpp has the arithmetic.

#include "kernels/decode.hpp"

namespace packmul::PACKMUL_ISA {

/// The bytes of a vector, each in 16 bits, so that a product's leading digits land in the high
/// byte.
struct Fractions {
  U32 even;
  U32 odd;

  Fractions() = default;
  PACKMUL_INLINE Fractions(U32 bytes, std::uint16_t factor)
      : even(low_bytes_times(bytes, factor)), odd(high_bytes_times(bytes, factor)) {}

  /// Drops the leading digits and moves up the next.
  PACKMUL_INLINE void shift(std::uint16_t factor) {
    even = low_bytes_times(even, factor);
    odd = low_bytes_times(odd, factor);
  }

  [[nodiscard]] PACKMUL_INLINE U32 leading() const {
    return as<U32>(as<U16>(even) >> 8) | (odd & 0xFF00FF00U);
  }
};

template <int Place>
inline constexpr CodeTable digit_table = [] {
  CodeTable table{};
  for (int i = 0; i < vector_bytes; ++i) table.codes[i] = i % 16 / Place % 3;
  return table;
}();

/// Calls `visit(digit, codes)` for the first `Digits` of each byte of a line.
template <int Digits, class Visit>
PACKMUL_INLINE void for_each_digit(const std::uint8_t* line, Visit visit) {
  // Where a look-up is one instruction, it pays to take two digits at a time.
  constexpr int at_once = PACKMUL_HAS_INT8 ? 2 : 1;
  const auto factor = [](int digit) -> std::uint16_t {
    return at_once == 2 && digit + 1 < Digits ? 9 : 3;
  };
  const Words bytes = read_line<U32>(line);
  Fractions fractions[line_parts];
  PACKMUL_UNROLL
  for (int digit = 0; digit < Digits; digit += at_once) {
    Words leading;
    PACKMUL_UNROLL
    for (int i = 0; i < line_parts; ++i) {
      if (digit == 0) fractions[i] = {bytes.part[i], factor(0)};
      if (digit > 0) fractions[i].shift(factor(digit));
      leading.part[i] = fractions[i].leading();
    }
    if (factor(digit) == 3) {
      visit(digit, leading);
    } else {
      visit(digit, each<look_up>(read<U32>(digit_table<3>.codes), leading));
      visit(digit + 1, each<look_up>(read<U32>(digit_table<1>.codes), leading));
    }
  }
}

/// Calls `visit(quad, digit, codes)` for the 64 quads of a record, line by line.
template <class Visit>
PACKMUL_INLINE void for_each_base_three_quad(const std::uint8_t* record, Visit visit) {
  const auto visit_run = [&]<DigitRun Run>() PACKMUL_INLINE_LAMBDA {
    const std::uint8_t* lines = record + half_line_bytes + Run.first_byte * tile_rows;
#pragma GCC unroll 1
    for (std::ptrdiff_t line = 0; line < Run.bytes / 4; ++line) {
      for_each_digit<Run.digits>(
          lines + line * line_bytes, [&](int digit, const Words& codes) PACKMUL_INLINE_LAMBDA {
            visit(line + (Run.first_code + digit * Run.bytes) / 4, digit, codes);
          });
    }
  };
  visit_run.template operator()<digit_runs[0]>();
  visit_run.template operator()<digit_runs[1]>();
  visit_run.template operator()<digit_runs[2]>();
}

/// The codes of one column of a record.
PACKMUL_INLINE Floats base_three_column(const std::uint8_t* record, int column) {
  constexpr std::uint32_t powers[]{1, 3, 9, 27, 81};
  int last = 0;
  while (last < 2 && column >= digit_runs[last + 1].first_code) ++last;
  const DigitRun& run = digit_runs[last];
  const int byte = run.first_byte + (column - run.first_code) % run.bytes;
  const Words line = read_line<U32>(record + half_line_bytes + byte / 4 * line_bytes);
  const Words moved = (line >> (byte % 4 * 8)) * powers[(column - run.first_code) / run.bytes];
  return each<to_floats>(((moved & 0xFFU) * 3U) >> 8);
}

}  // namespace packmul::PACKMUL_ISA
