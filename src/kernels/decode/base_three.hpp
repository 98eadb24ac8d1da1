#pragma once

// From lines of base-3 digits to quads of codes. formats/base_three.hpp has the arithmetic.

#include "kernels/decode/codes.hpp"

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

  [[nodiscard]] PACKMUL_INLINE U32 leading() const { return high_bytes(even, odd); }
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

/// For each quad of a record: its line, and the power of 3 that moves its digit to the front.
struct DigitPlaces {
  std::uint8_t lines[span_steps * step_quads];
  std::uint8_t powers[span_steps * step_quads];
};

inline constexpr DigitPlaces digit_places = [] {
  DigitPlaces places{};
  for (const DigitRun& run : digit_runs) {
    for (int digit = 0, power = 1; digit < run.digits; ++digit, power *= 3) {
      for (int byte = 0; byte < run.bytes; byte += 4) {
        const int quad = (run.first_code + digit * run.bytes + byte) / 4;
        places.lines[quad] = (run.first_byte + byte) / 4;
        places.powers[quad] = power;
      }
    }
  }
  return places;
}();

PACKMUL_INLINE U32 digits_at(U32 bytes, std::uint16_t power) {
  Fractions fractions(bytes, power);
  fractions.shift(3);
  return fractions.leading();
}

/// The codes of any one quad of a record.
PACKMUL_INLINE Words base_three_quad(const std::uint8_t* record, int quad) {
  const std::uint8_t* line = record + half_line_bytes + digit_places.lines[quad] * line_bytes;
  return each<digits_at>(read_line<U32>(line), std::uint16_t{digit_places.powers[quad]});
}

}  // namespace packmul::PACKMUL_ISA
