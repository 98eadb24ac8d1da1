#include "quantize/importance.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

/// Other text may wake a channel that calibration found dead, so none counts for nothing.
void raise_and_normalize(std::span<float> weights) {
  std::vector<float> alive;
  std::ranges::copy_if(weights, std::back_inserter(alive), [](float it) { return it > 0; });
  if (alive.empty()) alive.push_back(1);
  const auto middle = alive.begin() + std::ssize(alive) / 2;
  std::ranges::nth_element(alive, middle);
  const float largest = std::ranges::max(alive);
  const float floor = std::max(*middle / largest / 1024, 0x1p-40F);
  for (float& weight : weights) weight = std::max(weight / largest, floor);
}

}  // namespace

Importance::Importance(const std::optional<ConstMatrix>& given, std::int64_t rows,
                       std::int64_t columns)
    : columns_(columns) {
  if (!given) return;
  if (given->columns != columns) {
    fail("quantize: the importance has ", given->columns, " values a row, but the weight has ",
         columns, " columns.");
  }
  if (rows == 0) return;
  if (given->rows < 1 || rows % given->rows != 0) {
    fail("quantize: ", given->rows, " rows of importance cannot share out the weight's ", rows,
         ".");
  }
  rows_each_ = rows / given->rows;
  weights_.resize(given->rows * columns);
  for (std::int64_t row = 0; row < given->rows; ++row) {
    const std::span weights(weights_.data() + row * columns, columns);
    read_values(part_of_row(*given, row, 0, columns), weights.data());
    const auto bad =
        std::ranges::find_if(weights, [](float it) { return !std::isfinite(it) || it < 0; });
    if (bad != weights.end()) {
      fail("quantize: the importance must be finite and not negative, but column ",
           bad - weights.begin(), " has ", *bad, ".");
    }
    raise_and_normalize(weights);
  }
}

}  // namespace packmul
