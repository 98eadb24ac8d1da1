#pragma once

#include <cstdint>
#include <vector>

#include "support/weights.hpp"

namespace packmul::test {

/// What `Weight::from_codes` takes.
struct GroupedValues {
  GroupedValues(Format format, std::int64_t rows, std::int64_t columns);
  explicit GroupedValues(const Weight& weight);

  [[nodiscard]] Weight packed() const;

  Format format;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t groups;
  Bytes codes;
  std::vector<float> scales;
  Bytes zero_points;
};

/// Any finite codes and any zero points, under scales that make them about `weight_size`.
GroupedValues arbitrary_groups(Random& random, Format format, std::int64_t rows,
                               std::int64_t columns);
/// Each row repeats one code and zero point at their limits.
GroupedValues extreme_groups(Format format, std::int64_t columns);

}  // namespace packmul::test
