#include "support/int8_weights.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

namespace packmul::test {

Weight Int8Values::packed(Format format) const {
  Bytes blocks(rows * (4 + columns));
  for (std::int64_t row = 0; row < rows; ++row) {
    std::uint8_t* bytes = blocks.data() + row * (4 + columns);
    std::memcpy(bytes, &scales[row], 4);
    std::copy_n(codes.begin() + row * columns, columns, bytes + 4);
  }
  return Weight::from_blocks(blocks, Format("int8"), rows, columns).converted(format);
}

Int8Values int8_values(Random& random, Format format, std::int64_t rows, std::int64_t columns,
                       const std::function<float()>& level) {
  constexpr std::array<Range, 6> blocks{{{1, 4}, {8, 1}, {16, 1}, {1, 1}, {4, 1}, {2, 1}}};
  Int8Values values{rows, columns, std::vector<std::int8_t>(rows * columns), {}};
  const std::int64_t first_block = random.below(blocks.size());
  std::vector<bool> is_kept(columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto [height, width] = blocks.at((first_block + row / 16) % blocks.size());
    for (std::int64_t column = 0; column < columns; ++column) {
      if (row % height == 0 && column % width == 0)
        is_kept[column] = !format.is_sparse() || random.below(4) == 0;
      if (!is_kept[column - column % width]) continue;
      values.codes[row * columns + column] = std::clamp<long>(std::lround(level()), -128, 127);
    }
    values.scales.push_back(weight_size / 40 * (0.5F + random.uniform()));
  }
  return values;
}

}  // namespace packmul::test
