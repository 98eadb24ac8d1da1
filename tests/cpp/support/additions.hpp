#pragma once

#include <vector>

#include "support/array.hpp"
#include "support/random.hpp"

namespace packmul::test {

inline constexpr unsigned a_scale = 1;
inline constexpr unsigned an_order = 2;
inline constexpr unsigned some_adapters = 4;
inline constexpr unsigned a_delta = 8;
inline constexpr unsigned all_additions = 15;

struct AddedWeight {
  Weight weight;
  /// Row by row, from the base's values and the definition of `Additions`.
  std::vector<double> values;
};

/// Additions of those kinds, each about as large as the weight, which owns them.
AddedWeight with_random_additions(Random& random, const Weight& base, unsigned kinds);

/// `x * values^T`, row by row.
std::vector<double> reference_product(const Array& x, const std::vector<double>& values);

/// Gaussian rows, and between them some with outliers, some that cancel and some that are tiny.
Array varied_rows(Random& random, std::int64_t rows, std::int64_t columns,
                  DType type = DType::Float32);

}  // namespace packmul::test
