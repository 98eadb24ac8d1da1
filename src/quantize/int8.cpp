#include "quantize/int8.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "quantize/numbers.hpp"
#include "runtime/arithmetic.hpp"
#include "tiles/int8_rows.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

/// Compares bits, so that a NaN wins.
float row_amax(std::span<const float> values) {
  return quantizer::amax_of(values.data(), static_cast<int>(values.size()));
}

/// Clips the largest values by up to a half, where their columns count for little.
float best_scale(std::span<const float> values, const float* weights) {
  const float widest = int8_scale(values);
  std::vector<std::int8_t> codes(values.size());
  float best = widest;
  double least = INFINITY;
  for (const float share : {1.0F, 0.98F, 0.95F, 0.9F, 0.82F, 0.7F, 0.5F}) {
    round_to_int8(values, share * widest, codes.data());
    double error = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double miss = values[i] - share * widest * static_cast<float>(codes[i]);
      error += weights[i] * miss * miss;
    }
    if (error < least) best = share * widest;
    least = std::min(least, error);
  }
  return best;
}

}  // namespace

std::vector<float> checked_row(const ConstMatrix& values, std::int64_t row, Format format) {
  std::vector<float> floats(values.columns);
  read_values(part_of_row(values, row, 0, values.columns), floats.data());
  if (!(row_amax(floats) < 0x1p127F)) fail_to_quantize(floats, format, row, 0);
  return floats;
}

float int8_scale(std::span<const float> values) { return row_amax(values) / 127; }

void round_to_int8(std::span<const float> values, float scale, std::int8_t* codes) {
  constexpr float rounder = 0x1.8p23F;
  std::ranges::transform(values, codes, [=](float value) {
    const float level = scale == 0 ? 0 : std::min(std::max(value / scale, -128.0F), 127.0F);
    return static_cast<std::int8_t>(std::bit_cast<std::int32_t>(level + rounder));
  });
}

Weight quantize_int8(const ConstMatrix& values, Format format, const Importance& importance,
                     const Executor& executor) {
  const auto quantize_row = [&](std::int64_t row, std::int8_t* codes) {
    const std::vector<float> floats = checked_row(values, row, format);
    const float* weights = importance.of_row(row);
    const float scale = weights == nullptr ? int8_scale(floats) : best_scale(floats, weights);
    round_to_int8(floats, scale, codes);
    return scale;
  };
  return pack_int8(format, values.rows, values.columns, quantize_row, executor);
}

}  // namespace packmul
