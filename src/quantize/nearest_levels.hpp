#pragma once

// Rounds four values at a time to the levels of a grouped format. Each class has `level`, the
// nearest to a value in units of the scale, and `code`, its public code.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

#include "formats/elements.hpp"
#include "formats/levels.hpp"
#include "quantize/code_rounding.hpp"

namespace packmul::quantizer {

using Four [[gnu::vector_size(16)]] = float;
using FourInts [[gnu::vector_size(16)]] = std::int32_t;

inline Four four(float value) { return value - Four{}; }
inline FourInts bits_of(Four values) { return std::bit_cast<FourInts>(values); }
inline FourInts truncated(Four values) { return __builtin_convertvector(values, FourInts); }

inline Four clamped(Four values, Four low, Four high) {
  values = values > low ? values : low;
  return values < high ? values : high;
}

class IntegerLevels {
 public:
  /// The levels are the multiples of `unit` from `lowest` to `highest` times it.
  IntegerLevels(int lowest, int highest, float unit, int zero_code)
      : low_(four(static_cast<float>(lowest) * unit)),
        high_(four(static_cast<float>(highest) * unit)),
        shifter_(0x1.8p23F * unit),
        zero_code_(zero_code) {}

  [[nodiscard]] Four level(Four values) const { return shifted(values) - shifter_; }
  [[nodiscard]] FourInts code(Four values) const { return bits_of(shifted(values)) + zero_code_; }

 private:
  /// Its last place is a unit.
  [[nodiscard]] Four shifted(Four values) const { return clamped(values, low_, high_) + shifter_; }

  Four low_;
  Four high_;
  float shifter_;
  int zero_code_;
};

class TableLevels {
 public:
  explicit TableLevels(const CodeValues& values) {
    std::array<int, count> codes;
    for (int code = 0; code < count; ++code) codes[code] = code;
    std::ranges::sort(codes, {}, [&](int code) { return std::pair(values[code], code); });
    // Of equal levels, the lower code serves.
    for (int i = 1; i < count; ++i)
      codes[i] = values[codes[i]] == values[codes[i - 1]] ? codes[i - 1] : codes[i];
    for (int i = 0; i < count; ++i) {
      const int before = codes[std::max(i - 1, 0)];
      borders_[i] = four((values[before] + values[codes[i]]) / 2);
      code_changes_[i] = FourInts{} + (i == 0 ? before : before ^ codes[i]);
      level_changes_[i] = bits_of(four(values[codes[i]]));
      if (i > 0) level_changes_[i] ^= bits_of(four(values[before]));
    }
  }

  [[nodiscard]] Four level(Four values) const {
    return std::bit_cast<Four>(climb(values, level_changes_));
  }
  [[nodiscard]] FourInts code(Four values) const { return climb(values, code_changes_); }

 private:
  static constexpr int count = 16;

  /// Each border that a value passes flips the bits that differ across it.
  [[nodiscard]] FourInts climb(Four values, const FourInts (&changes)[count]) const {
    FourInts result = changes[0];
#pragma GCC unroll 16
    for (int i = 1; i < count; ++i) result ^= (values > borders_[i]) & changes[i];
    return result;
  }

  Four borders_[count];
  FourInts code_changes_[count];
  FourInts level_changes_[count];
};

class SmallFloatLevels {
 public:
  explicit SmallFloatLevels(CodeType type)
      : rounding_(code_facts[static_cast<int>(type)], BlockScale::E8M0) {}

  [[nodiscard]] Four level(Four values) const { return rounding_.nearest_value(values); }
  [[nodiscard]] FourInts code(Four values) const {
    return std::bit_cast<FourInts>(rounding_.nearest(values));
  }

  /// The E8M0 scale that the MX specification gives a block with this amax.
  [[nodiscard]] std::uint32_t shared_exponent(float amax) const {
    return rounding_.choose(bits_of(four(amax)) & INT32_MAX, ScaleRule::Floor, 1).scales[0];
  }

 private:
  using FourWords [[gnu::vector_size(16)]] = std::uint32_t;

  CodeRounding<Four, FourInts, FourWords> rounding_;
};

}  // namespace packmul::quantizer
