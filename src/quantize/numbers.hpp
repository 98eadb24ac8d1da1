#pragma once

// Small arithmetic helpers, in forms that compilers vectorize without fast-math.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "formats/half.hpp"

namespace packmul::quantizer {

inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }
inline float clamp(float value, float low, float high) { return lesser(greater(value, low), high); }

/// As arguments both values are read up front, which leaves no branch to vectorize around.
inline float select(bool condition, float if_true, float if_false) {
  return condition ? if_true : if_false;
}

/// Zero where the inverse overflows: such a scale is zero in float16, so any code will do.
inline float inverse_or_zero(float scale) {
  return std::abs(scale) > 0x1p-128F ? 1.0F / scale : 0.0F;
}

/// The nearest integer, for magnitudes below 2^22.
inline float round_to_even(float value) {
  constexpr float last_place_is_one = 0x1.8p23F;
  return (value + last_place_is_one) - last_place_is_one;
}

/// Whether `value` rounds to a finite float16.
inline bool fits_half(float value) { return std::abs(value) < 65520.0F; }

inline float amax_of(const float* values, int count) {
  // Magnitudes order as their bits do, and only an integer maximum vectorizes.
  std::int32_t largest = 0;
  for (int i = 0; i < count; ++i) {
    largest = std::max(largest, std::bit_cast<std::int32_t>(values[i]) & 0x7FFFFFFF);
  }
  return std::bit_cast<float>(largest);
}

struct Interval {
  float low = 0;
  float high = 0;
};

/// `count` is a multiple of 4.
inline Interval value_range(const float* values, int count) {
  using Four [[gnu::vector_size(16)]] = float;
  Four low = values[0] - Four{};
  Four high = low;
  for (int i = 0; i < count; i += 4) {
    Four next;
    std::memcpy(&next, values + i, sizeof next);
    low = next < low ? next : low;
    high = next > high ? next : high;
  }
  return {std::min({low[0], low[1], low[2], low[3]}),
          std::max({high[0], high[1], high[2], high[3]})};
}

/// The first value of largest magnitude, with its sign.
inline float extreme_value(const float* values, int count) {
  const auto [low, high] = value_range(values, count);
  if (-low != high) return std::copysign(greater(-low, high), low + high);
  return *std::find_if(values, values + count,
                       [magnitude = high](float value) { return std::abs(value) == magnitude; });
}

}  // namespace packmul::quantizer
