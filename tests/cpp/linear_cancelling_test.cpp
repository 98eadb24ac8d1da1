// Results that are small beside their terms, so that rounding the terms would drown them.

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

constexpr std::int64_t outputs = 96;
constexpr std::int64_t inputs = 512;
constexpr double row_bound = 0.04;

/// Neighbours are opposites, which most formats keep, so that a mean in the input cancels.
Array balanced_weights(Random& random, std::int64_t rows = outputs, std::int64_t columns = inputs) {
  Array values = gaussian_array(random, rows, columns);
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < columns; column += 2) {
      values.set(row, column, weight_size * values.get(row, column));
      values.set(row, column + 1, -values.get(row, column));
    }
  }
  return values;
}

class Cancelling : public LinearTest {
 protected:
  /// The call's bound and each row's. Each of up to 16 rows keeps the call's.
  static void add(Problems& problems, const Array& x, const Weight& weight,
                  const std::optional<Array>& bias = {}, const Variant& variant = {}) {
    const bool is_few = x.rows() <= 16;
    problems.emplace_back(x, weight, Tolerance{Scope::Row, is_few ? general_bound : row_bound},
                          bias, variant);
    if (!is_few) problems.emplace_back(x, weight, Tolerance{Scope::Call}, bias, variant);
  }

  template <class Value>
  static void add_each_path(Problems& problems, const Weight& weight, Value value) {
    for (const int rows : {1, 8, 21, 50})
      add(problems, make_array(rows, weight.columns(), value), weight);
  }

  void expect_fast_accurate(const std::function<void(Problems&)>& make) {
    for (const Problem& problem : shared(make)) {
      const Array y = problem.run(backend, Precision::Fast, DType::Float32);
      EXPECT_TRUE(problem.accepts(y, Precision::Fast));
    }
  }
};

class LinearCancelling : public Cancelling {};
INSTANTIATE_TEST_SUITE_P(, LinearCancelling,
                         testing::Combine(testing::ValuesIn(tested_formats()),
                                          testing::ValuesIn(backends())),
                         format_and_backend_name);

TEST_P(LinearCancelling, ActiveInputsMeetSmallColumns) {
  expect_fast_accurate([&](Problems& problems) {
    const auto value = [&](auto, auto column) {
      return weight_size * random.gaussian() * (column < 64 ? 0.01F : 1);
    };
    const Weight weight = Weight::quantize(make_array(outputs, inputs, value).input(), format);
    add_each_path(problems, weight,
                  [&](auto, auto column) { return column < 64 ? random.gaussian() : 0; });
  });
}

TEST_P(LinearCancelling, MeansOfAnySize) {
  expect_fast_accurate([&](Problems& problems) {
    const Weight weight = Weight::quantize(balanced_weights(random).input(), format);
    // Rows on both sides of each arithmetic's limit share a call.
    add_each_path(problems, weight, [&](auto row, auto) {
      return random.gaussian() + 100 * std::pow(0.6F, static_cast<float>(row % 12));
    });
  });
}

TEST_P(LinearCancelling, ACrowdOfOutliersOverZeroWeights) {
  expect_fast_accurate([&](Problems& problems) {
    const auto value = [&](auto, auto at) {
      return at % 4 == 1 ? 0 : weight_size * random.gaussian();
    };
    const Weight weight = Weight::quantize(make_array(outputs, inputs, value).input(), format);
    add_each_path(problems, weight,
                  [&](auto, auto at) { return random.gaussian() * (at % 4 == 1 ? 15.0F : 1); });
  });
}

// Rounded to nearest, both factors would have periodic errors, which add up in full.
TEST_P(LinearCancelling, PeriodicRowsMeetCosines) {
  expect_fast_accurate([&](Problems& problems) {
    const auto wave = [](double turns) {
      return static_cast<float>(std::cos(2 * std::numbers::pi * turns));
    };
    const auto value = [&](double row, double column) {
      return weight_size * wave((96 + row) * (column + 0.5) / (2 * inputs));
    };
    const Weight weight = Weight::quantize(make_array(64, inputs, value).input(), format);
    add_each_path(problems, weight, [&](std::int64_t row, double column) {
      return wave(column / static_cast<double>(3 + row % 30) + 0.37 * static_cast<double>(row));
    });
  });
}

/// For code that all formats share.
class LinearCancellingTerms : public Cancelling {};
INSTANTIATE_TEST_SUITE_P(, LinearCancellingTerms,
                         testing::Combine(testing::Values(Format("q8_0"), Format("f32")),
                                          testing::ValuesIn(backends())),
                         format_and_backend_name);

TEST_P(LinearCancellingTerms, ABiasThatTakesOutAMean) {
  expect_fast_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, inputs);
    std::vector<float> values(outputs * inputs);
    weight.dequantize({values.data(), outputs, inputs});
    const Array bias = make_array(1, outputs, [&](auto, auto out) {
      return -30 * std::accumulate(&values[out * inputs], &values[out * inputs] + inputs, 0.0F);
    });
    for (const int rows : {1, 50}) {
      add(problems, make_array(rows, inputs, [&](auto, auto) { return 30 + random.gaussian(); }),
          weight, bias);
    }
  });
}

// Errors that are alike add up in full, where independent ones would add up in their squares.
TEST_P(LinearCancellingTerms, ABackgroundThatRoundsToZeroMeetsWeightsOfOneSign) {
  expect_fast_accurate([&](Problems& problems) {
    for (const int pools : {1, 8}) {
      const auto value = [&](auto row, auto column) {
        return column * pools / inputs == row % pools ? 1 + 0.2F * random.gaussian() : 0;
      };
      const Weight weight = Weight::quantize(make_array(outputs, inputs, value).input(), format);
      add_each_path(problems, weight,
                    [&](auto, auto at) { return at % 2 == 0 ? 0.009F : random.gaussian(); });
    }
  });
}

TEST_P(LinearCancellingTerms, FewOutputs) {
  expect_fast_accurate([&](Problems& problems) {
    for (const int few : {1, 2, 5}) {
      const Weight weight = gaussian_weight(random, format, few, inputs);
      for (int turn = 0; turn < 4; ++turn)
        add_each_path(problems, weight, [&](auto, auto) { return random.gaussian(); });
    }
  });
}

TEST_P(LinearCancellingTerms, AViewIsJudgedByItsOwnRows) {
  expect_fast_accurate([&](Problems& problems) {
    // Loud inputs count for the first rows, and are only noise to the others.
    const auto value = [&](auto row, auto column) {
      return row >= 40 && column % 2 == 0 ? 0 : weight_size * random.gaussian();
    };
    const Weight whole = Weight::quantize(make_array(outputs, inputs, value).input(), format);
    for (const Weight& view : {whole, whole.slice_rows(40, outputs),
                               whole.slice_rows(41, 90).slice_columns(38, 500).scaled(1e6F)}) {
      add_each_path(problems, view,
                    [&](auto, auto at) { return random.gaussian() * (at % 2 == 0 ? 30.0F : 1); });
    }
  });
}

TEST_P(LinearCancellingTerms, WeightsAndInputsOfAnySize) {
  expect_fast_accurate([&](Problems& problems) {
    const Weight weight = Weight::quantize(balanced_weights(random).input(), format);
    for (const auto [input, scale] : {std::array{1e-25F, 1.0F}, {1e-11F, 1e-15F}, {1e20F, 1e10F}}) {
      add_each_path(problems, weight.scaled(scale),
                    [&, input = input](auto, auto) { return input * (100 + random.gaussian()); });
    }
  });
}

TEST_P(LinearCancellingTerms, Transposed) {
  expect_fast_accurate([&](Problems& problems) {
    const Array balanced = balanced_weights(random, 128, inputs);
    const auto value = [&](auto row, auto column) { return balanced.get(column, row); };
    const Weight weight = Weight::quantize(make_array(inputs, 128, value).input(), format);
    const Array x = make_array(50, inputs, [&](auto, auto) { return 100 + random.gaussian(); });
    add(problems, x, weight, {}, {.transposed = true});
  });
}

TEST_P(LinearCancellingTerms, AdaptersThatOutweighTheWeight) {
  expect_fast_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, inputs).scaled(1e-5F);
    Adapters adapters = gaussian_adapters(random, weight, 8);
    adapters.down = balanced_weights(random, 8);
    const Array x = make_array(50, inputs, [&](auto, auto) { return 1000 + random.gaussian(); });
    add(problems, x, weight, {}, {.adapters = adapters});
  });
}

/// Each row's distance from `exact`.
std::vector<double> row_errors(const Problem& problem, Backend backend) {
  const Array fast = problem.run(backend, Precision::Fast, DType::Float32);
  const Array exact = problem.run(backend, Precision::Exact, DType::Float32);
  std::vector<double> errors;
  for (int row = 0; row < fast.rows(); ++row) {
    double error = 0;
    double energy = 0;
    for (int out = 0; out < fast.columns(); ++out) {
      error += std::pow(fast.get(row, out) - exact.get(row, out), 2);
      energy += std::pow(exact.get(row, out), 2);
    }
    errors.push_back(std::sqrt(error / energy));
  }
  return errors;
}

// The check must not buy its bound by running everything in float.
TEST_P(LinearCancellingTerms, OrdinaryRowsStayInEightBits) {
  // The errors of iq1_m's neighbours are so alike that its margin can send a few rows to float.
  for (const auto& [name, most_again] : {std::pair{"q4_0", 0.0}, {"iq1_s", 0.0}, {"iq1_m", 0.2}}) {
    const Weight weight = gaussian_weight(random, Format(name), 256, inputs);
    for (const int rows : {4, 50}) {
      const Problem problem(gaussian_array(random, rows, inputs), weight);
      const auto is_in_float = [](double error) { return error < 0.004; };
      const auto in_float = std::ranges::count_if(row_errors(problem, backend), is_in_float);
      EXPECT_EQ(in_float <= most_again * rows, backend.name() != "portable") << name;
    }
  }
}

// Eight weights of iq1_m share the sign of their offset, and so of their rounding errors.
TEST_P(LinearCancelling, RowsThatAreConstantInShortRuns) {
  expect_fast_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, inputs);
    const Array runs = gaussian_array(random, 50, inputs / 8);
    add(problems, make_array(50, inputs, [&](auto row, auto at) { return runs.get(row, at / 8); }),
        weight);
  });
}

TEST_P(LinearCancellingTerms, RowsThatRunAgainMakeUpForTheOthers) {
  const auto half_zeros = [&](auto, auto at) {
    return at % 2 == 0 ? 0 : weight_size * random.gaussian();
  };
  const Weight weight =
      Weight::quantize(make_array(512, inputs, half_zeros).input(), Format("q8_0"));
  std::ptrdiff_t most_over = 0;
  for (const float loud : {2.0F, 2.5F, 3.0F, 3.5F, 4.0F}) {
    for (const DType type : {DType::Float32, DType::BFloat16}) {
      const auto value = [&](auto, auto at) {
        return random.gaussian() * (at % 2 == 0 ? loud : 1);
      };
      const Problem problem(make_array(64, inputs, value, type), weight, Tolerance{Scope::Call});
      EXPECT_TRUE(problem.accepts(problem.run(backend, Precision::Fast, type), Precision::Fast));
      const auto is_over = [](double error) { return error > general_bound; };
      most_over = std::max(most_over, std::ranges::count_if(row_errors(problem, backend), is_over));
    }
  }
  EXPECT_EQ(most_over >= 8, backend.name() != "portable") << most_over;
}

}  // namespace
}  // namespace packmul::test
