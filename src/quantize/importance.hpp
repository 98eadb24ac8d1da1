#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "packmul/matrix.hpp"

namespace packmul {

/// What each column's squared error counts for, in each row of a weight.
class Importance {
 public:
  /// Throws an Error unless `given` suits a weight of this shape.
  Importance(const std::optional<ConstMatrix>& given, std::int64_t rows, std::int64_t columns);

  /// Positive weights of at most 1, or null if all columns count alike.
  [[nodiscard]] const float* of_row(std::int64_t row) const {
    return weights_.empty() ? nullptr : weights_.data() + row / rows_each_ * columns_;
  }

 private:
  std::vector<float> weights_;
  std::int64_t rows_each_ = 1;
  std::int64_t columns_;
};

}  // namespace packmul
