#include "support/additions.hpp"

#include <cmath>
#include <memory>
#include <numeric>
#include <utility>

#include "support/problem.hpp"
#include "support/weights.hpp"

namespace packmul::test {

AddedWeight with_random_additions(Random& random, const Weight& base, unsigned kinds) {
  const std::int64_t rows = base.rows();
  const std::int64_t columns = base.columns();
  const auto has = [&](unsigned kind) { return (kinds & kind) != 0; };
  std::vector<std::int64_t> order(columns);
  std::iota(order.begin(), order.end(), 0);
  for (std::int64_t i = 1; has(an_order) && i < columns; ++i)
    std::swap(order[i], order[random.below(i + 1)]);
  const Array scale = make_array(
      1, columns, [&](auto, auto) { return has(a_scale) ? std::exp(random.gaussian() / 2) : 1; });
  const auto owner = std::make_shared<std::pair<Adapters, Array>>(
      gaussian_adapters(random, base, 5),
      make_array(rows, columns, [&](auto, auto) { return weight_size * random.gaussian(); }));
  const auto& [adapters, delta] = *owner;

  const Array stored = dequantized(base);
  std::vector<double> values(rows * columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t place = 0; place < columns; ++place) {
      const std::int64_t column = order[place];
      double value = double{stored.get(row, place)} / scale.get(0, column);
      if (has(a_delta)) value += delta.get(row, column);
      for (std::int64_t i = 0; has(some_adapters) && i < adapters.gains.columns(); ++i) {
        value += double{adapters.up.get(row, i)} * adapters.gains.get(0, i) *
                 adapters.down.get(i, column);
      }
      values[row * columns + column] = value;
    }
  }

  Additions additions{.owner = owner};
  if (has(a_scale)) additions.input_scale = scale.first_row();
  if (has(an_order)) additions.input_order = order;
  if (has(a_delta)) additions.delta = delta.input();
  if (has(some_adapters))
    additions.adapters = {adapters.down.input(), adapters.up.input(), adapters.gains.first_row()};
  return {kinds == 0 ? base : base.with(additions), values};
}

std::vector<double> reference_product(const Array& x, const std::vector<double>& values) {
  const std::vector<float> inputs = x.values();
  std::vector<double> y;
  for (auto row = inputs.begin(); row != inputs.end(); row += x.columns()) {
    for (auto weights = values.begin(); weights != values.end(); weights += x.columns())
      y.push_back(std::inner_product(row, row + x.columns(), weights, 0.0));
  }
  return y;
}

Array varied_rows(Random& random, std::int64_t rows, std::int64_t columns, DType type) {
  const auto value = [&](auto row, auto column) {
    if (row % 5 == 1) return random.gated() + (column % 97 == row ? 200.0F : 0);
    if (row % 5 == 2) return column % 2 == 0 ? 50 * random.gaussian() : random.gaussian();
    return random.gaussian() * (row % 7 == 3 ? 1e-30F : 1);
  };
  return make_array(rows, columns, value, type);
}

}  // namespace packmul::test
