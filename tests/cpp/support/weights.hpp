#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "support/array.hpp"
#include "support/random.hpp"

namespace packmul::test {

using Bytes = std::vector<std::uint8_t>;
using Range = std::pair<int, int>;

/// The standard deviation of test weights, which makes outputs about as large as activations.
inline constexpr float weight_size = 0.05F;

inline bool holds_floats(Format format) {
  return format.block_values() == 1 && !format.has_row_scales() && !format.is_grouped();
}

/// The shortest row of at least `columns` that the format can store.
std::int64_t fitting(Format format, std::int64_t columns);
std::size_t public_size(Format format, std::int64_t rows, std::int64_t columns);

/// Any that the format takes.
Bytes random_blocks(Random& random, Format format, std::int64_t rows, std::int64_t columns);

Bytes blocks_of(const Weight& weight);
Array dequantized(const Weight& weight, DType type = DType::Float32,
                  Order order = Order::Contiguous);

/// Quantized Gaussian values.
Weight gaussian_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns);
/// Quantized values from Student's t.
Weight heavy_tailed_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns);
/// Random public bytes under sane scales: codes and sub-scales that no quantizer would choose.
Weight arbitrary_weight(Random& random, Format format, std::int64_t rows, std::int64_t columns);
/// Each row repeats a block with its codes and sub-scales at their limits.
/// Scales are powers of two, so that float32 sums are exact.
Weight extreme_weight(Format format, std::int64_t columns);
/// A view of a 40 x 768 weight in which every block that lies wholly outside the view decodes to
/// NaN or, for a float format, also Inf.
Weight view_amid_poison(Random& random, Format format, Range rows, Range columns);

}  // namespace packmul::test
