// Each operator of a program against its definition.

#include <gmock/gmock.h>

#include <cmath>
#include <limits>

#include "support/programs.hpp"

namespace packmul::test {
namespace {

constexpr float nan = std::numeric_limits<float>::quiet_NaN();

class Operators : public Programs {};

FOR_EACH_PRECISION_AND_BACKEND(Operators);

TEST_P(Operators, Norms) {
  for (const std::int64_t size : {1, 7, 16, 45}) {
    for (const bool centers : {false, true}) {
      for (const bool has_bias : {false, true}) {
        Graph graph({3});
        // The rows differ in their mean, and the last is small beside epsilon.
        const auto value = [&](auto row, auto) {
          return (random.gaussian() + (row == 1 ? 5 : 0)) * (row == 2 ? 1e-3F : 1);
        };
        const Value x = graph.input(make_array(3, 3 * size, value));
        const Norm norm{{}, has_bias ? 1e-3F : 1e-6F, has_bias ? 1.0F : 0, centers};
        EXPECT_TRUE(is_right(graph, graph.norm(x, size, norm, has_bias)))
            << size << ", " << centers << ", " << has_bias;
      }
    }
  }
}

TEST_P(Operators, Activations) {
  for (const Activation activation : activations) {
    for (const std::int64_t width : {5, 16, 83}) {
      Graph graph({3});
      const Value x = graph.input(width);
      const Value factor = graph.input(width);
      EXPECT_TRUE(is_right(graph, graph.activate(x, activation, width == 16 ? nullptr : &factor)))
          << static_cast<int>(activation) << ", " << width;
    }
  }
}

TEST_P(Operators, ActivationsOverTheirWholeRange) {
  std::vector<float> points{0, nan, 1e-20F, 1e30F, -1e30F};
  for (int i = -400; i <= 400; ++i) points.push_back(static_cast<float>(i * std::abs(i)) / 1500);
  const std::int64_t count = std::ssize(points);
  for (const Activation activation : activations) {
    Graph graph({1});
    const Value x = graph.input(make_array(1, count, [&](auto, auto i) { return points[i]; }));
    const Value y = graph.activate(x, activation);
    const Array results = run(graph, graph.finish(y), count, {1});
    for (std::int64_t i = 0; i < count; ++i) {
      const double expected = y.rows[0][i];
      const double bound = 5e-7 * (1 + std::abs(results.get(0, i)));
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(results.get(0, i))
                                       : std::abs(results.get(0, i) - expected) <= bound)
          << static_cast<int>(activation) << " of " << points[i] << " is " << results.get(0, i);
    }
  }
}

TEST_P(Operators, SumsAndScales) {
  for (const std::int64_t width : {3, 16, 37}) {
    Graph graph({3});
    const Value a = graph.input(width);
    const Value b = graph.input(width);
    const Value factor = graph.input(1);
    EXPECT_TRUE(is_right(graph, graph.add(graph.scale_rows(a, factor), b, -0.3F))) << width;
  }
}

TEST_P(Operators, Concatenation) {
  Graph graph({3});
  const Value a = graph.input(5);
  EXPECT_TRUE(is_right(graph, graph.concatenate(graph.concatenate(a, graph.input(19)), a)));
}

TEST_P(Operators, AGateIsRightWhoeverReadsIt) {
  for (const char* format : {"q8_0", "bf16", "sparse_int8"}) {
    for (const std::int64_t rows : {1, 60}) {
      Graph graph({rows});
      const Weight weight = gaussian_weight(random, Format(format), 64, 64);
      const Value x = graph.input(64);
      const Value factor = graph.input(64);
      const Value alone = graph.activate(x, Activation::Gelu, &factor);
      const Value shared = graph.activate(factor, Activation::Silu);
      // It lies between the first gate and its product, and would take over a dead input.
      const Value between = graph.add(x, factor);
      const Value first =
          graph.concatenate(graph.linear(alone, weight), graph.linear(shared, weight));
      const Value y = graph.concatenate(first, graph.add(shared, between));
      EXPECT_TRUE(is_right(graph, y, product_tolerance)) << format << ", " << rows;
    }
  }
}

TEST_P(Operators, RotaryEmbeddings) {
  for (const RotaryPairs pairs : {RotaryPairs::Halves, RotaryPairs::Neighbours}) {
    for (const auto& [head_size, turned] : {std::pair{2, 1}, {7, 3}, {64, 32}, {80, 19}}) {
      Graph graph({3});
      const Value x = graph.input(3 * head_size);
      const Value cosines = graph.input(turned);
      const Value sines = graph.input(turned);
      // The first cannot work in place, and the second does.
      const Value once = graph.rotary(x, head_size, cosines, sines, pairs);
      EXPECT_TRUE(
          is_right(graph, graph.add(graph.rotary(once, head_size, sines, cosines, pairs), x)))
          << head_size;
    }
  }
}

TEST_P(Operators, PackedProducts) {
  const Weight wide = gaussian_weight(random, Format("q4_k"), 40, 256);
  const Weight other = gaussian_weight(random, Format("q8_0"), 37, 256);
  const Weight odd = gaussian_weight(random, Format("bf16"), 19, 37);
  for (const std::int64_t rows : {1, 5, 21}) {
    Graph graph({rows});
    const Value x = graph.input(256);
    const Value first = graph.linear(x, wide.slice_rows(3, 40), true);
    const Value gate = graph.activate(graph.linear(x, other), Activation::Sigmoid);
    // It runs with the other two, before the activation.
    const Value third = graph.linear(x, wide.slice_rows(0, 37));
    const Value y = graph.linear(graph.add(graph.add(first, gate), third), odd, true);
    EXPECT_TRUE(is_right(graph, y, product_tolerance)) << rows;
  }
}

TEST_P(Operators, ProductsRunInThePrecisionAndOnTheBackEndOfTheRun) {
  const Weight weight = gaussian_weight(random, Format("q4_0"), 70, 256);
  for (const bool is_shared : {false, true}) {
    Graph graph({20});
    const Value x = graph.input(256);
    if (is_shared) graph.linear(x, weight.slice_rows(0, 9));
    Array expected(20, 70);
    linear(graph.inputs(0, 20)[0], weight, expected.output(),
           {.precision = precision, .backend = backend});
    EXPECT_TRUE(run(graph, graph.finish(graph.linear(x, weight)), 70, {20}) == expected);
  }
}

TEST_P(Operators, DenseParametersOfAnyTypeAndStrides) {
  std::int64_t rows = 17;
  for (const DType type : all_types) {
    for (const Order order : input_orders) {
      Graph graph({rows = 20 - rows});
      graph.type = type;
      graph.order = order;
      const Value x = graph.input(19);
      const Value y = graph.dense(graph.norm(x, 19, {}, true), 23, true);
      EXPECT_TRUE(is_right(graph, graph.add(y, graph.input(23))))
          << name_of(type) << ", " << name_of(order);
    }
  }
}

TEST_P(Operators, AttentionTakesItsOptions) {
  Graph graph({9, 4}, {{0, 0, 1, 1, 0, 1, 1, 1, 1}});
  const Value queries = graph.input(4 * 9);
  const Value keys = graph.input(2 * 9);
  const Value y = graph.attention(queries, keys, graph.input(2 * 9), 9,
                                  {.scale = 0.7F, .window = 4, .soft_cap = 2}, true);
  EXPECT_TRUE(is_right(graph, y, attention_tolerance));
}

TEST_P(Operators, Mixtures) {
  Mixture mixture = random_mixture(random, 5, 64, 45);
  for (const auto& [rows, chosen] : {std::pair{1, 1}, {3, 5}, {7, 3}, {50, 2}}) {
    for (const bool renormalizes : {true, false}) {
      mixture.chosen = chosen;
      mixture.renormalizes = renormalizes;
      mixture.activation = renormalizes ? Activation::Silu : Activation::GeluTanh;
      Graph graph({rows});
      const Value x = graph.input(64);
      // Whole numbers often tie, and their exponentials would overflow.
      const auto logit = [&](auto, auto) { return static_cast<float>(100 + random.below(4)); };
      const Value y = graph.mixture(x, graph.input(make_array(rows, 5, logit)), mixture);
      EXPECT_TRUE(is_right(graph, y, product_tolerance)) << rows << ", " << renormalizes;
    }
  }
}

TEST_P(Operators, AnyLogitThatIsNanShowsInItsRow) {
  Graph graph({5});
  const Value x = graph.input(32);
  const auto logit = [&](auto row, auto expert) { return row == expert ? nan : random.gaussian(); };
  Value y =
      graph.mixture(x, graph.input(make_array(5, 4, logit)), random_mixture(random, 4, 32, 32));
  std::fill_n(y.rows.begin(), 4, std::vector<double>(32, nan));
  EXPECT_TRUE(is_right(graph, y, product_tolerance));
}

}  // namespace
}  // namespace packmul::test
