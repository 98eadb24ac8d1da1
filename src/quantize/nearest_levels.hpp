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
  SmallFloatLevels(SmallFloat type, float largest)
      : type_(type),
        largest_(four(largest)),
        least_normal_(std::bit_cast<Four>(FourInts{} + ((128 - type.bias) << 23))) {}

  [[nodiscard]] Four level(Four values) const {
    const auto [shifter, sum] = shifted(values);
    return std::bit_cast<Four>(bits_of(sum - shifter) | (bits_of(values) & INT32_MIN));
  }

  [[nodiscard]] FourInts code(Four values) const {
    const auto [shifter, sum] = shifted(values);
    const int first_exponent = 128 - type_.bias + 23 - type_.mantissa_bits;
    const FourInts binades = (bits_of(shifter) >> 23) - first_exponent;
    const FourInts sign = (bits_of(values) >> 31) & (1 << (type_.bits - 1));
    return (binades << type_.mantissa_bits) + (bits_of(sum) - bits_of(shifter)) + sign;
  }

 private:
  struct Shifted {
    Four shifter;  // a power of two whose last place is the magnitude's own
    Four sum;
  };

  [[nodiscard]] Shifted shifted(Four values) const {
    const Four size = clamped(std::bit_cast<Four>(bits_of(values) & INT32_MAX), Four{}, largest_);
    const FourInts exponent = bits_of(size > least_normal_ ? size : least_normal_) & 0x7F800000;
    const auto shifter = std::bit_cast<Four>(exponent + ((23 - type_.mantissa_bits) << 23));
    return {shifter, size + shifter};
  }

  SmallFloat type_;
  Four largest_;
  Four least_normal_;
};

}  // namespace packmul::quantizer
