// Types, strides and views.

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(LinearLayout);

constexpr std::array few_and_many_rows{2, 35};

TEST_P(LinearLayout, AnyMixOfTypes) {
  const Problems& all = shared([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 21, fitting(format, 70));
    for (const int rows : few_and_many_rows) {
      for (const DType type : all_types) {
        for (const DType bias_type : all_types) {
          const Array x = gaussian_array(random, rows, weight.columns(), type);
          problems.emplace_back(x, weight, Tolerance{}, gaussian_array(random, 1, 21, bias_type));
        }
      }
    }
  });
  for (const Problem& problem : all) {
    for (const DType output : all_types) expect_accurate(problem, output);
  }
}

TEST_P(LinearLayout, ActivationAndBiasStrides) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 21, fitting(format, 70));
    for (const int rows : few_and_many_rows) {
      for (const DType type : all_types) {
        for (const Order order : input_orders) {
          const Array x = gaussian_array(random, rows, weight.columns(), type, order);
          problems.emplace_back(x, weight, Tolerance{}, gaussian_array(random, 1, 21, type, order));
        }
      }
    }
  });
}

TEST_P(LinearLayout, OutputStrides) {
  const Problems& all = shared([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 21, fitting(format, 70));
    for (const int rows : few_and_many_rows) {
      problems.emplace_back(gaussian_array(random, rows, weight.columns()), weight);
    }
  });
  for (const Problem& problem : all) {
    for (const DType output : all_types) {
      for (const Order order : output_orders) expect_accurate(problem, output, order);
    }
  }
}

void add_view(std::vector<Problem>& problems, Random& random, const Weight& view) {
  for (const int rows : {1, 5, 35}) {
    const DType type = all_types.at(problems.size() / 2 % 3);
    const Array x = gaussian_array(random, rows, view.columns(), type);
    problems.emplace_back(x, view, Tolerance{}, gaussian_array(random, 1, view.rows(), type));
  }
}

TEST_P(LinearLayout, RowViews) {
  const Problems& all = shared([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 100, fitting(format, 64));
    for (const auto& [begin, end] :
         {Range{0, 5}, {1, 16}, {3, 9}, {15, 17}, {16, 48}, {9, 73}, {21, 100}, {99, 100}}) {
      add_view(problems, random, weight.slice_rows(begin, end));
    }
  });
  for (const Problem& problem : all) expect_accurate(problem, problem.input_type(), Order::Padded);
}

// A view of a few columns is left to the next test: there a weight may be far smaller than the
// offset and scale that it is made of, so the size of the result says little about its error.
TEST_P(LinearLayout, ColumnViews) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 40, 1280).slice_rows(13, 35);
    for (const auto& [begin, end] : {Range{0, 77},
                                     {1, 256},
                                     {32, 160},
                                     {130, 387},
                                     {224, 288},
                                     {256, 768},
                                     {255, 1025},
                                     {1003, 1280}}) {
      add_view(problems, random, weight.slice_columns(begin, end));
    }
  });
}

TEST_P(LinearLayout, NarrowColumnViews) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 20, 512);
    for (const auto& [begin, end] : {Range{0, 9}, {3, 14}, {27, 38}, {250, 263}, {501, 512}}) {
      add_view(problems, random, weight.slice_columns(begin, end));
    }
  });
}

TEST_P(LinearLayout, OneColumnViewPicksThatColumn) {
  const Weight weight = gaussian_weight(random, format, 20, 512);
  for (const int column : {0, 1, 31, 32, 255, 256, 511}) {
    const Weight view = weight.slice_columns(column, column + 1);
    const Array expected = dequantized(view);
    for (const int rows : few_and_many_rows) {
      const Problem problem(make_array(rows, 1, [](auto, auto) { return 1.0F; }), view);
      for (const Precision precision : precisions) {
        const Array y = problem.run(backend, precision, DType::Float32);
        const double bound = precision == Precision::Fast ? 2 * general_bound : exact_bound;
        for (std::int64_t out = 0; out < view.rows(); ++out) {
          EXPECT_NEAR(y.get(rows - 1, out), expected.get(out, 0), bound * weight_size);
        }
      }
    }
  }
}

TEST_P(LinearLayout, LargeWeightsBesideAViewCostNoAccuracy) {
  expect_all_accurate([&](Problems& problems) {
    const auto value = [&](auto, auto column) {
      return (column >= 192 && column < 320 ? 1.0F : 30.0F) * weight_size * random.gaussian();
    };
    const Weight weight = Weight::quantize(make_array(64, 512, value).input(), format);
    problems.emplace_back(gaussian_array(random, 70, 128), weight.slice_columns(192, 320),
                          Tolerance{Scope::Call, general_bound});
  });
}

TEST_P(LinearLayout, AScaleMultipliesTheWeightsAndNotTheBias) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight =
        gaussian_weight(random, format, 131, 256).scaled(-0.3F).slice_rows(1, 131);
    for (const std::int64_t rows : path_rows) {
      problems.emplace_back(gaussian_array(random, rows, 256), weight, Tolerance{},
                            gaussian_array(random, 1, weight.rows()));
    }
  });
}

TEST_P(LinearLayout, NothingOutsideAViewLeaksIn) {
  expect_all_accurate([&](Problems& problems) {
    for (const Range& columns : {Range{0, 45}, {33, 255}, {256, 512}, {261, 290}, {301, 768}}) {
      add_view(problems, random, view_amid_poison(random, format, {5, 27}, columns));
    }
  });
}

}  // namespace
}  // namespace packmul::test
