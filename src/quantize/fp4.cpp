#include "quantize/fp4.hpp"

#include <limits>

#include "formats/byte_scales.hpp"
#include "formats/ggml_fp4.hpp"
#include "quantize/numbers.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul::quantizer {
namespace {

constexpr int magnitudes = 8;
constexpr float top_level = spec::fp4_levels[magnitudes - 1];

/// Stores the code of the nearest multiple of `unit` for each value. Ties go down, as in ggml.
template <int Count>
void store_nearest(const float* __restrict values, float unit, std::uint8_t* __restrict codes) {
#pragma GCC unroll 1
  for (int i = 0; i < Count; ++i) {
    const float size = std::abs(values[i]);
    int code = 0;
#pragma GCC unroll 8
    for (int above = 1; above < magnitudes; ++above) {
      const auto level = static_cast<float>(spec::fp4_levels[above]);
      code += size > unit * ((level + spec::fp4_levels[above - 1]) / 2) ? 1 : 0;
    }
    codes[i] = static_cast<std::uint8_t>(code + (code > 0 && values[i] < 0 ? magnitudes : 0));
  }
}

/// Of those codes, with weights if there are any.
template <int Count>
float squared_error(const float* values, const float* weights, float unit) {
  const float inverse = inverse_or_zero(unit);
  std::array<float, Count> misses;
#pragma GCC unroll 1
  for (int i = 0; i < Count; ++i) {
    const float size = std::abs(values[i]);
    const float steps = lesser(size * inverse, top_level);
    // A power of two whose last place is the distance between levels there.
    const auto binade = std::max(std::bit_cast<std::int32_t>(steps) & 0x7F800000, 128 << 23);
    const auto shifter = std::bit_cast<float>(binade + (22 << 23));
    const float miss = size - unit * ((steps + shifter) - shifter);
    misses[i] = miss * miss;
  }
  for (int i = 0; weights != nullptr && i < Count; ++i) misses[i] *= weights[i];
#pragma GCC unroll 8
  for (int half = Count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) misses[i] += misses[half + i];
  }
  return misses[0];
}

/// The byte of the largest scale that is no more than `value`.
int float8_below(float value) {
  if (value < 0x1p-6F) return static_cast<int>(value * 0x1p9F);
  return static_cast<int>(std::bit_cast<std::uint32_t>(value) >> 20) - (120 << 3);
}

}  // namespace

PACKMUL_WIDE_VECTORS bool fit_exponent(const float* values, const float* weights, Block& block) {
  constexpr int count = spec::mxfp4.layout.block;
  const float largest = amax_of(values, count);
  // Kernels need room to sum a span's products before they apply the activations' scale.
  if (largest >= 0x1p100F) return false;
  // Kernels take the lowest scale for zero, so it gets no other codes.
  if (largest < 0x1p-124F) {
    block.subs[0] = 0;
    std::fill_n(block.codes.begin(), count, 0);
    return true;
  }
  block.subs[0] = static_cast<std::uint8_t>(std::floor(std::log2(largest)) - 2 + 127);
  std::uint8_t* codes = block.codes.data();
  if (weights != nullptr && largest > 0x1p-50F && largest < 0x1p50F) {
    const int by_rule = block.subs[0];
    float least = std::numeric_limits<float>::infinity();
    for (const int byte : {by_rule, by_rule + 1, by_rule - 1}) {
      const float error = squared_error<count>(values, weights, half_power_of_two(byte));
      if (error < least) block.subs[0] = static_cast<std::uint8_t>(byte);
      least = lesser(least, error);
    }
  }
  store_nearest<count>(values, half_power_of_two(block.subs[0]), codes);
  return true;
}

PACKMUL_WIDE_VECTORS bool fit_float8_scales(const float* values, const float* weights,
                                            Block& block) {
  constexpr Layout layout = spec::nvfp4.layout;
  for (int group = 0; group < layout.block / layout.group; ++group, values += layout.group) {
    const float fitting = amax_of(values, layout.group) * 2 / top_level;
    if (fitting > 1.125F * float8_scale(largest_float8_scale)) return false;
    std::uint8_t* codes = &block.codes[group * layout.group];
    const float* own = weights == nullptr ? nullptr : weights + group * layout.group;
    // From a slight clip up to the scale that puts the largest value on the second highest level.
    const int below = std::min(float8_below(fitting), largest_float8_scale);
    float least = std::numeric_limits<float>::infinity();
    for (int byte = std::max(below - 1, 0); byte <= std::min(below + 6, largest_float8_scale);
         ++byte) {
      const float error = squared_error<layout.group>(values, own, float8_scale(byte) / 2);
      if (error >= least) continue;
      least = error;
      block.subs[group] = static_cast<std::uint8_t>(byte);
    }
    store_nearest<layout.group>(values, float8_scale(block.subs[group]) / 2, codes);
  }
  return true;
}

}  // namespace packmul::quantizer
