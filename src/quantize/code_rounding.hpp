#pragma once

// The encoder of MX and FP8, for weights and for training: it chooses scales and rounds to codes. A
// processor compiles this for its vectors and a GPU for single numbers, so both make the same bits.

#include <type_traits>

#include "formats/small_floats.hpp"
#include "tiles/steps/parts.hpp"

namespace packmul {

inline constexpr std::int32_t infinity_bits = 0x7F800000;

template <class Words>
PACKMUL_DEVICE Words mixed(Words words) {
  words = (words ^ words >> 16) * 0x21F0AAADU;
  words = (words ^ words >> 15) * 0x735A2D97U;
  return words ^ words >> 15;
}

/// A value's random number comes from the sum of its row's key and its column's.
class NoiseKeys {
 public:
  PACKMUL_DEVICE explicit NoiseKeys(std::uint64_t seed)
      : key_(mix(mix(seed >> 32) + seed)), of_columns_(mixed(key_)) {}

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t of_row(std::uint64_t row) const {
    return mixed(key_ + mix(row));
  }

  [[nodiscard]] PACKMUL_DEVICE std::uint32_t of_column(std::uint64_t column) const {
    return mix(of_columns_ + column);
  }

 private:
  PACKMUL_DEVICE static std::uint32_t mix(std::uint64_t number) {
    return mixed(static_cast<std::uint32_t>(number));
  }

  std::uint32_t key_;
  std::uint32_t of_columns_;
};

/// Of float32, int32 and uint32, or of vectors of them.
template <class F, class I, class U>
class CodeRounding {
 public:
  PACKMUL_DEVICE CodeRounding(const CodeFacts& facts, BlockScale scale_type)
      : largest_(facts.largest - F{}),
        least_(I{} + ((facts.least_exponent + 127) << 23)),
        dropped_(23 - facts.mantissa_bits),
        top_exponent_(facts.top_exponent),
        sign_shift_(32 - facts.bits),
        is_integer_(facts.top_exponent == facts.least_exponent),
        scale_type_(scale_type) {}

  struct Chosen {
    U scales;
    /// Values are multiplied by these, or for float32 scales divided. NaN gives zero codes.
    F factors;
  };

  [[nodiscard]] PACKMUL_DEVICE Chosen choose(I amaxes, ScaleRule rule, float tensor_scale) const {
    const auto is_finite = amaxes < infinity_bits;
    const F ratio = as<F>(amaxes) / largest_;
    const F nan = as<F>(I{} + 0x7FC00000);
    if (scale_type_ == BlockScale::Float32) {
      const F scales = is_finite ? larger(ratio, 0x1p-126F - F{}) : nan;
      return {as<U>(scales), scales};
    }
    if (scale_type_ == BlockScale::E4M3) {
      constexpr CodeFacts e4m3 = code_facts[static_cast<int>(CodeType::E4M3)];
      const F wanted = larger(ratio / tensor_scale, 0x1p-6F - F{});
      const I codes = CodeRounding(e4m3, scale_type_).nearest_size(wanted);
      const F factors = 1 / tensor_scale / as<F>((codes << 20) + (120 << 23));
      return {as<U>(is_finite ? codes : 0x7F), is_finite ? factors : nan};
    }
    I biased = (amaxes >> 23) - top_exponent_;
    if (rule == ScaleRule::Ceil) {
      biased = as<I>(ratio) >> 23 & 0xFF;
      biased = ratio > power_of_two(biased) ? biased + 1 : biased;
    }
    biased = smaller(larger(biased, I{}), I{} + 254);
    return {as<U>(is_finite ? biased : 255), is_finite ? power_of_two(254 - biased) : nan};
  }

  /// The codes of values that have met their factors, in each word's low byte.
  [[nodiscard]] PACKMUL_DEVICE U nearest(F scaled) const {
    scaled = without_nan(scaled);
    return with_sign(nearest_size(magnitude(scaled)), scaled);
  }

  /// What those codes stand for, where no value is NaN.
  [[nodiscard]] PACKMUL_DEVICE F nearest_value(F scaled) const {
    const F clipped = smaller(magnitude(scaled), largest_);
    const F anchor = as<F>(binade_of(clipped) + (dropped_ << 23));
    return as<F>(as<U>(clipped + anchor - anchor) | (as<U>(scaled) & 0x80000000U));
  }

  [[nodiscard]] PACKMUL_DEVICE U stochastic(F scaled, U keys) const {
    scaled = without_nan(scaled);
    const F noise = converted<F>(as<I>(mixed(keys) >> 8)) * 0x1p-24F;
    const F clipped = smaller(magnitude(scaled), largest_);
    const I binade = binade_of(clipped);
    const F steps = clipped * as<F>(((254U + 23 - dropped_) << 23) - as<U>(binade));
    const I below = converted<I>(steps);
    const I size = noise < steps - converted<F>(below) ? below + 1 : below;
    return with_sign(size + first_code(binade), scaled);
  }

  /// Of E8M0 or E4M3 scales.
  PACKMUL_DEVICE static F scale_values(BlockScale type, U bytes) {
    if (type == BlockScale::E8M0) {
      const U bits = bytes << 23;
      return as<F>(((bytes + 1) & 0xFEU) == 0U ? bits | 1U << 22 : bits);  // 2^-127 and NaN
    }
    const U size = bytes & 0x7FU;
    const F normal = as<F>((size << 20) + (120U << 23));
    const F finite = size < 8U ? converted<F>(as<I>(size)) * 0x1p-9F : normal;
    return as<F>(size == 0x7FU ? ~U{} : as<U>(finite) | (bytes ^ size) << 24);
  }

 private:
  template <class To, class From>
  PACKMUL_DEVICE static To as(From value) {
    return __builtin_bit_cast(To, value);
  }

  template <class To, class From>
  PACKMUL_DEVICE static To converted(From value) {
    if constexpr (std::is_arithmetic_v<From>) {
      return static_cast<To>(value);
    } else {
      return __builtin_convertvector(value, To);
    }
  }

  template <class T>
  PACKMUL_DEVICE static T larger(T a, T b) {
    return a > b ? a : b;
  }

  template <class T>
  PACKMUL_DEVICE static T smaller(T a, T b) {
    return a < b ? a : b;
  }

  PACKMUL_DEVICE static F magnitude(F values) { return as<F>(as<I>(values) & 0x7FFFFFFF); }

  PACKMUL_DEVICE static F without_nan(F values) {
    return values == values ? values : F{};  // NOLINT(misc-redundant-expression)
  }

  /// From 2^-127, which is subnormal.
  PACKMUL_DEVICE static F power_of_two(I biased) {
    return as<F>(larger(biased << 23, I{} + (1 << 22)));
  }

  [[nodiscard]] PACKMUL_DEVICE I binade_of(F magnitudes) const {
    return larger(as<I>(magnitudes) & infinity_bits, least_);
  }

  [[nodiscard]] PACKMUL_DEVICE I first_code(I binade) const {
    return (binade - least_) >> dropped_;
  }

  /// Adding a power of two whose last bit is worth one step makes the processor round.
  [[nodiscard]] PACKMUL_DEVICE I nearest_size(F magnitudes) const {
    const F clipped = smaller(magnitudes, largest_);
    const I binade = binade_of(clipped);
    const I anchor = binade + (dropped_ << 23);
    return as<I>(clipped + as<F>(anchor)) - anchor + first_code(binade);
  }

  [[nodiscard]] PACKMUL_DEVICE U with_sign(I sizes, F values) const {
    if (is_integer_) return as<U>(as<I>(values) < 0 ? -sizes : sizes);
    return as<U>(sizes) | (as<U>(values) & 0x80000000U) >> sign_shift_;
  }

  F largest_;
  I least_;
  int dropped_;
  int top_exponent_;
  int sign_shift_;
  bool is_integer_;
  BlockScale scale_type_;
};

}  // namespace packmul
