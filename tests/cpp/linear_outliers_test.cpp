// A row with outliers is large enough to hide the errors of the others, so each row is judged
// alone.

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(LinearOutliers);

constexpr Tolerance each_row{Scope::Row, general_bound};
constexpr std::array outlier_rows{1, 6, 35};
constexpr std::int64_t outputs = 131;

TEST_P(LinearOutliers, OneBeyondTheRangeOfFloat16) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, 256);
    const auto value = [&](auto, auto) {
      const float size = 1 + 29 * random.uniform();
      return size * random.sign();
    };
    for (const DType type : {DType::Float32, DType::BFloat16}) {
      for (const int rows : outlier_rows) {
        Array x = make_array(rows, weight.columns(), value, type);
        x.set(rows / 2, random.below(x.columns()), 6.6e4F);
        problems.emplace_back(x, weight, each_row);
      }
    }
  });
}

TEST_P(LinearOutliers, NeighboursWhoseSumOverflowsFloat16) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, 256);
    for (const DType type : {DType::Float32, DType::Float16}) {
      for (const int rows : outlier_rows) {
        Array x = gaussian_array(random, rows, weight.columns(), type);
        for (int column = 64; column < 96; ++column) x.set(rows / 2, column, 3000);
        problems.emplace_back(x, weight, each_row);
      }
    }
  });
}

/// Weights of every eighth column are zero, so that outliers there add little to the result and
/// any precision that they take from their neighbours shows.
Weight weight_with_quiet_columns(Random& random, Format format, std::int64_t columns) {
  const auto value = [&](auto, auto column) {
    return column % 8 == 5 ? 0.0F : weight_size * random.gaussian();
  };
  return Weight::quantize(make_array(outputs, columns, value).input(), format);
}

/// Puts outliers into up to `count` quiet columns of a row.
void scatter(Random& random, Array& x, std::int64_t row, int count, std::int64_t first_column = 0) {
  for (int i = 0; i < count; ++i) {
    const std::int64_t column = random.below(x.columns() / 8) * 8 + (13 - first_column % 8) % 8;
    x.set(row, column, 300 * random.sign());
  }
}

TEST_P(LinearOutliers, InDifferentColumnsOfEachRow) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = weight_with_quiet_columns(random, format, 768);
    for (const int rows : outlier_rows) {
      Array x = gaussian_array(random, rows, weight.columns());
      for (int row = 0; row < rows; ++row) scatter(random, x, row, (row + 3) % 6);
      problems.emplace_back(x, weight, each_row, gaussian_array(random, 1, outputs));
    }
  });
}

TEST_P(LinearOutliers, InAView) {
  expect_all_accurate([&](Problems& problems) {
    const Weight view =
        weight_with_quiet_columns(random, format, 512).slice_rows(3, 130).slice_columns(43, 501);
    for (const int rows : outlier_rows) {
      Array x = gaussian_array(random, rows, view.columns(), DType::Float32, Order::Transposed);
      for (int row = 0; row < rows; ++row) scatter(random, x, row, 3, view.first_column());
      problems.emplace_back(x, view, each_row);
    }
  });
}

TEST_P(LinearOutliers, TooManyToRankOverZeroWeights) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = weight_with_quiet_columns(random, format, 512);
    constexpr std::array counts{9, 20, 32, 64};
    for (const int rows : outlier_rows) {
      Array x = gaussian_array(random, rows, weight.columns());
      for (int row = 0; row < rows; ++row) scatter(random, x, row, counts.at(row % counts.size()));
      problems.emplace_back(x, weight, each_row);
    }
  });
}

TEST_P(LinearOutliers, VeryManyInSomeRows) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, outputs, 512);
    constexpr std::array counts{40, 0, 12, 2, 200, 0, 20};
    for (const int rows : outlier_rows) {
      Array x = gaussian_array(random, rows, weight.columns());
      for (int row = 0; row < rows; ++row) scatter(random, x, row, counts.at(row % counts.size()));
      problems.emplace_back(x, weight, each_row, gaussian_array(random, 1, outputs));
    }
  });
}

}  // namespace
}  // namespace packmul::test
