// A weight's input scale, input order, adapters and delta, against their definition in float64.

#include <gmock/gmock.h>

#include <cmath>
#include <memory>

#include "support/additions.hpp"
#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

ONE_FORMAT_SUITE(WeightAdditions, "q4_0");

constexpr std::int64_t outputs = 83;
constexpr std::int64_t inputs = 300;

/// Off the edges of tiles and blocks.
Weight some_view(Random& random, Format format) {
  return gaussian_weight(random, format, 90, 512).slice_rows(3, 86).slice_columns(37, 337);
}

void expect_values(const Weight& weight, const AddedWeight& whole, Range first) {
  const Array found = dequantized(weight);
  for (std::int64_t row = 0; row < weight.rows(); ++row) {
    for (std::int64_t column = 0; column < weight.columns(); ++column) {
      const double value = whole.values[(first.first + row) * inputs + first.second + column];
      ASSERT_NEAR(found.get(row, column), value, 1e-6 * (1 + std::abs(value)));
    }
  }
}

TEST(Additions, DequantizeGivesTheirDefinitionInEveryView) {
  Random random;
  const Weight base = some_view(random, Format("q4_0")).scaled(-0.7F);
  for (unsigned kinds = 0; kinds <= all_additions; ++kinds) {
    const AddedWeight it = with_random_additions(random, base, kinds);
    expect_values(it.weight, it, {0, 0});
    const Weight view = it.weight.slice_columns(20, 290).slice_rows(5, 70).slice_columns(1, 99);
    expect_values(view, it, {5, 21});
    EXPECT_TRUE(dequantized(it.weight.base()) == dequantized(base));
    EXPECT_EQ(it.weight.tiles().data(), base.tiles().data());

    Array picked(2, view.columns());
    view.dequantize_rows(std::vector<std::int64_t>{9, 0}, picked.output());
    EXPECT_EQ(picked.get(0, 7), dequantized(view).get(9, 7));
  }
}

TEST_P(WeightAdditions, EveryCombinationInBothProducts) {
  expect_all_accurate([&](Problems& problems) {
    const Weight base = some_view(random, format).scaled(1.5F);
    for (unsigned kinds = 1; kinds <= all_additions; ++kinds) {
      const Weight whole = with_random_additions(random, base, kinds).weight;
      for (const Weight& weight : {whole, whole.slice_rows(2, 80).slice_columns(33, 270)}) {
        for (const std::int64_t rows : {2, 50}) {
          problems.emplace_back(gaussian_array(random, rows, weight.columns()), weight, Tolerance{},
                                gaussian_array(random, 1, weight.rows()));
          std::optional<Array> bias;
          if (rows == 2) bias = gaussian_array(random, 1, weight.columns());
          problems.emplace_back(gaussian_array(random, rows, weight.rows()), weight, Tolerance{},
                                bias, Variant{.transposed = true});
        }
      }
    }
  });
}

TEST_P(WeightAdditions, DeltasOfAnyTypeAndStride) {
  expect_all_accurate([&](Problems& problems) {
    const Weight base = some_view(random, format);
    for (const DType type : all_types) {
      for (const Order order : {Order::Contiguous, Order::Transposed, Order::ReversedColumns}) {
        const auto delta =
            std::make_shared<Array>(gaussian_array(random, outputs, inputs, type, order));
        const Weight weight = base.with({.delta = delta->input(), .owner = delta});
        for (const std::int64_t rows : {1, 17, order == Order::Contiguous ? 530 : 40})
          problems.emplace_back(gaussian_array(random, rows, inputs, type), weight);
      }
    }
    // Its transposed product has more outputs than one task takes.
    const Weight wide =
        with_random_additions(random, gaussian_weight(random, format, 290, 1120), a_delta).weight;
    for (const std::int64_t rows : {1, 16, 17}) {
      problems.emplace_back(gaussian_array(random, rows, 290), wide, Tolerance{}, std::nullopt,
                            Variant{.transposed = true});
    }
  });
}

TEST_P(WeightAdditions, SparseWeightsTakeThemToo) {
  expect_all_accurate([&](Problems& problems) {
    const Weight base = some_view(random, Format("sparse_int8"));
    for (const unsigned kinds : {all_additions, a_delta | some_adapters}) {
      const Weight weight = with_random_additions(random, base, kinds).weight;
      for (const std::int64_t rows : path_rows) {
        problems.emplace_back(gaussian_array(random, rows, inputs), weight);
        problems.emplace_back(gaussian_array(random, rows, outputs), weight, Tolerance{},
                              std::nullopt, Variant{.transposed = true});
      }
    }
  });
}

TEST_P(WeightAdditions, ADeltaThatCancelsTheTilesKeepsTheContract) {
  const Weight base = gaussian_weight(random, format, 256, 512);
  const Array values = dequantized(base);
  const Array delta = make_array(256, 512, [&](auto row, auto column) {
    return 0.03F * weight_size * random.gaussian() - values.get(row, column);
  });
  const Weight weight = base.with({.delta = delta.input()});
  for (const DType type : {DType::Float32, DType::BFloat16}) {
    for (const std::int64_t rows : path_rows) {
      const Problem problem(gaussian_array(random, rows, 512, type), weight, {Scope::Call});
      EXPECT_TRUE(problem.accepts(problem.run(backend, Precision::Fast, type), Precision::Fast));
    }
  }
}

TEST_P(WeightAdditions, AResidualNeitherHidesNorCancelsTheProduct) {
  const Weight base = gaussian_weight(random, format, 256, 512);
  for (const unsigned kinds : {0U, all_additions}) {
    const AddedWeight it = with_random_additions(random, base, kinds);
    for (const std::int64_t rows : path_rows) {
      const Array x = gaussian_array(random, rows, 512);
      const Array bias = gaussian_array(random, 1, 256);
      const std::vector<double> product = reference_product(x, it.values);
      // Odd rows are nearly cancelled.
      const auto value = [&](auto row, auto column) {
        const double whole = product[row * 256 + column] + bias.get(0, column);
        return static_cast<float>(row % 2 == 0 ? random.gaussian() : -0.97 * whole);
      };
      const Array residual = make_array(rows, 256, value, DType::Float32, Order::Spaced);
      Array y(rows, 256);
      linear(x.input(), it.weight, y.output(),
             {.bias = bias.first_row(), .backend = backend, .residual = residual.input()});
      for (std::int64_t row = 0; row < rows; ++row) {
        double error = 0;
        double energy = 0;
        for (std::int64_t i = 0; i < 256; ++i) {
          const double whole = product[row * 256 + i] + bias.get(0, i) + residual.get(row, i);
          error += std::pow(y.get(row, i) - whole, 2);
          energy += whole * whole;
        }
        EXPECT_LT(std::sqrt(error / energy), (rows > 16 ? 2 : 1) * general_bound) << row;
      }
    }
  }
}

TEST(Additions, ATransposedProductAddsTheResidual) {
  Random random;
  for (const char* name : {"q4_0", "sparse_int8"}) {
    for (const unsigned kinds : {0U, an_order}) {
      const Weight weight =
          with_random_additions(random, some_view(random, Format(name)), kinds).weight;
      const Array x = gaussian_array(random, 3, outputs);
      const Array residual = gaussian_array(random, 3, inputs);
      Array without(3, inputs);
      Array y(3, inputs);
      transposed_linear(x.input(), weight, without.output(), {.precision = Precision::Exact});
      transposed_linear(x.input(), weight, y.output(), {.residual = residual.input()});
      for (std::int64_t i = 0; i < inputs; ++i)
        EXPECT_NEAR(y.get(2, i), without.get(2, i) + residual.get(2, i), 1e-5);
    }
  }
}

TEST(Additions, ViewsKeepTheOwnerAlive) {
  Random random;
  auto delta = std::make_shared<Array>(gaussian_array(random, outputs, inputs));
  const std::weak_ptr<Array> watcher = delta;
  std::optional<Weight> view = some_view(random, Format("q8_0"))
                                   .with({.delta = delta->input(), .owner = delta})
                                   .slice_columns(3, 9);
  delta.reset();
  EXPECT_FALSE(watcher.expired());
  view = view->base();
  EXPECT_TRUE(watcher.expired());
}

TEST(Additions, BadOnesAreRefused) {
  Random random;
  const Weight base = gaussian_weight(random, Format("int8"), 4, 3);
  const auto ordered = [&](const std::vector<std::int64_t>& order) {
    return ERROR_OF(base.with({.input_order = order}));
  };
  EXPECT_THAT(ordered({0, 1}), HasSubstr("2 entries for 3 columns"));
  EXPECT_THAT(ordered({0, 1, 1}), HasSubstr("1 is out of range or comes twice"));
  EXPECT_THAT(ordered({0, 3, 1}), HasSubstr("3 is out of range"));
  EXPECT_THAT(ordered({0, -1, 1}), HasSubstr("-1 is out of range"));
  for (const float bad : {0.0F, -1.0F, NAN, INFINITY}) {
    const std::array scale{1.0F, bad, 1.0F};
    EXPECT_THAT(ERROR_OF(base.with({.input_scale = ConstVector{scale.data(), 3}})),
                HasSubstr("positive and finite, but column 1"));
  }
  const Array wrong = gaussian_array(random, 3, 4);
  EXPECT_THAT(ERROR_OF(base.with({.input_scale = wrong.first_row()})), HasSubstr("4 values for 3"));
  EXPECT_THAT(ERROR_OF(base.with({.delta = wrong.input()})), HasSubstr("must be 4 x 3, not 3 x 4"));
  const LowRank term{wrong.input(), wrong.input(), wrong.first_row()};
  EXPECT_THAT(ERROR_OF(base.with({.adapters = term})), HasSubstr("down must be 4 x 3"));
}

TEST(Additions, NothingDropsThemSilently) {
  Random random;
  const Weight weight =
      with_random_additions(random, gaussian_weight(random, Format("int8"), 4, 3), a_scale).weight;
  const auto says_so = HasSubstr("would leave out the weight's additions");
  EXPECT_THAT(ERROR_OF(weight.with({})), says_so);
  EXPECT_THAT(ERROR_OF(blocks_of(weight)), says_so);
  EXPECT_THAT(ERROR_OF(weight.converted(Format("sparse_int8"))), says_so);
  EXPECT_THAT(ERROR_OF(weight.to_codes({}, {}, {})), says_so);
  EXPECT_THAT(ERROR_OF(weight.rounded_from({})), says_so);
  EXPECT_THAT(ERROR_OF(uint8_linear({}, weight, Matrix{})), says_so);
  const Array x = gaussian_array(random, 1, 3);
  Array y(1, 4);
  EXPECT_THAT(ERROR_OF(linear(x.input(), weight, y.output(), {.input_scale = x.first_row()})),
              HasSubstr("Give them to with()"));
  EXPECT_THAT(ERROR_OF(linear(x.input(), weight, y.output(), {.residual = x.input()})),
              HasSubstr("the residual must be 1 x 4, not 1 x 3"));
}

}  // namespace
}  // namespace packmul::test
