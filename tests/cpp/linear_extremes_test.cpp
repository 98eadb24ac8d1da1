// Values at the edges of what the arithmetic can hold.

#include <algorithm>
#include <cmath>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(LinearExtremes);

constexpr std::array wide_range_types{DType::Float32, DType::BFloat16};

TEST_P(LinearExtremes, IntegerSumsDoNotSaturate) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = extreme_weight(format, 1024);
    for (const std::int64_t rows : path_rows) {
      for (const float sign : {1.0F, -1.0F}) {
        const auto value = [&](auto row, auto) { return row % 3 == 2 ? -sign : sign; };
        problems.emplace_back(make_array(rows, weight.columns(), value), weight,
                              Tolerance{Scope::Output, general_bound});
      }
      // Mixed signs make the error of each output random.
      const auto mixed = [&](auto, auto) { return random.sign(); };
      problems.emplace_back(make_array(rows, weight.columns(), mixed), weight);
    }
  });
}

TEST_P(LinearExtremes, ZeroRowsGiveExactlyTheBias) {
  const Weight weight = arbitrary_weight(random, format, 21, 256);
  const auto value = [&](auto row, auto) { return row % 2 == 0 ? 0.0F : random.student(); };
  for (const DType type : all_types) {
    const Array bias = gaussian_array(random, 1, weight.rows(), type);
    for (const std::int64_t rows : path_rows) {
      const Problem problem(make_array(rows, weight.columns(), value, type), weight, {}, bias);
      for (const Precision precision : precisions) {
        const std::vector<float> y = problem.run(backend, precision, type).values();
        for (std::int64_t row = 0; row < rows; row += 2) {
          const auto first = y.begin() + row * weight.rows();
          ASSERT_EQ(std::vector(first, first + weight.rows()), bias.values())
              << "row " << row << " of " << rows << ", " << name_of(type);
        }
      }
    }
  }
}

TEST_P(LinearExtremes, ZeroWeightsGiveExactlyTheBias) {
  const Array zeros = make_array(21, 256, [](auto, auto) { return 0.0F; });
  const Weight weight = Weight::quantize(zeros.input(), format);
  const auto value = [&](auto, auto column) { return column == 7 ? 500.0F : random.gaussian(); };
  for (const DType type : all_types) {
    const Array bias = gaussian_array(random, 1, weight.rows(), type);
    for (const std::int64_t rows : path_rows) {
      const Problem problem(make_array(rows, weight.columns(), value, type), weight, {}, bias);
      const Array biases = make_array(rows, 21, [&](auto, auto out) { return bias.get(0, out); });
      for (const Precision precision : precisions) {
        ASSERT_EQ(problem.run(backend, precision, type).values(), biases.values())
            << rows << " rows, " << name_of(type);
      }
    }
  }
}

TEST_P(LinearExtremes, NanOrInfShowsInItsRowAlone) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 21, fitting(format, 300));
    for (const std::int64_t rows : path_rows) {
      for (const float poison : {NAN, INFINITY, -INFINITY}) {
        const DType type = all_types.at(problems.size() / 2 % 3);
        Array x = gaussian_array(random, rows, weight.columns(), type);
        const std::int64_t column = poison > 0 ? x.columns() - 1 : random.below(x.columns());
        x.set(random.below(rows), column, poison);
        problems.emplace_back(x, weight);
      }
    }
  });
}

TEST_P(LinearExtremes, HugeAndTinyRowsSideBySide) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 21, 256);
    constexpr std::array sizes{1e30F, 1e-30F, 1.0F};
    for (const DType type : wide_range_types) {
      for (const std::int64_t rows : path_rows) {
        for (const int first : {0, 1}) {
          const auto value = [&](auto row, auto) {
            return sizes.at((first + row) % sizes.size()) * random.gaussian();
          };
          problems.emplace_back(make_array(rows, weight.columns(), value, type), weight);
        }
      }
    }
  });
}

TEST_P(LinearExtremes, ResultsNearTheLargestFloatStayFinite) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 21, 256);
    const auto value = [&](auto, auto) { return 1e37F * random.gaussian(); };
    for (const DType type : wide_range_types) {
      for (const std::int64_t rows : path_rows) {
        problems.emplace_back(make_array(rows, weight.columns(), value, type), weight);
      }
    }
  });
}

TEST_P(LinearExtremes, SubnormalActivationsGiveNearlyZero) {
  const Weight weight = gaussian_weight(random, format, 21, 256);
  const auto value = [&](auto, auto) { return 1e-39F * random.gaussian(); };
  const auto is_tiny = [](float output) { return std::abs(output) < 1e-37F; };
  for (const DType type : wide_range_types) {
    for (const int rows : {1, 35}) {
      const Problem problem(make_array(rows, weight.columns(), value, type), weight);
      for (const Precision precision : precisions) {
        EXPECT_TRUE(std::ranges::all_of(problem.run(backend, precision, type).values(), is_tiny))
            << rows << " rows, " << name_of(type);
      }
    }
  }
}

}  // namespace
}  // namespace packmul::test
