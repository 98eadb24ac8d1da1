#pragma once

// Where tq1_0 keeps its codes. A byte is a fraction of 256 whose digits in base 3 are codes, so
// multiplying it by 3 moves the next one into the byte above.

#include <array>
#include <cstdint>

namespace packmul {

/// Digit `d` of byte `first_byte + i` is code `first_code + d * bytes + i`.
struct DigitRun {
  int first_byte;
  int bytes;
  int first_code;
  int digits;
};

inline constexpr DigitRun digit_runs[]{{0, 32, 0, 5}, {32, 16, 160, 5}, {48, 4, 240, 4}};
inline constexpr int base_three_bytes = 52;

using BaseThreeBytes = std::array<std::uint8_t, base_three_bytes>;

inline void read_digits(BaseThreeBytes bytes, std::uint8_t* __restrict codes) {
#pragma GCC unroll 3
  for (const DigitRun& run : digit_runs) {
    for (int digit = 0; digit < run.digits; ++digit) {
      for (int i = 0; i < run.bytes; ++i) {
        const int tripled = 3 * bytes[run.first_byte + i];
        codes[run.first_code + digit * run.bytes + i] = static_cast<std::uint8_t>(tripled >> 8);
        bytes[run.first_byte + i] = static_cast<std::uint8_t>(tripled);
      }
    }
  }
}

inline BaseThreeBytes write_digits(const std::uint8_t* codes) {
  BaseThreeBytes bytes{};
  for (const DigitRun& run : digit_runs) {
    for (int i = 0; i < run.bytes; ++i) {
      int number = 0;
      for (int digit = 0; digit < 5; ++digit) {
        number *= 3;
        if (digit < run.digits) number += codes[run.first_code + digit * run.bytes + i];
      }
      bytes[run.first_byte + i] = static_cast<std::uint8_t>((256 * number + 242) / 243);
    }
  }
  return bytes;
}

}  // namespace packmul
