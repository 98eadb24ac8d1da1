// The transposed product. A format adds only its decoder, so one format serves for the rest.

#include <cmath>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(TransposedFormats);
ONE_FORMAT_SUITE(Transposed, "q4_0");

constexpr std::array few_and_many_rows{3, 13};

Problem problem_of(Array x, const Weight& weight, Tolerance tolerance = {},
                   std::optional<Array> bias = {}) {
  return {std::move(x), weight, tolerance, std::move(bias), {.transposed = true}};
}

/// With a bias, since it is added at the edges too.
void add_problem(std::vector<Problem>& problems, Random& random, const Weight& weight,
                 std::int64_t rows) {
  const DType type = all_types.at(problems.size() % 3);
  problems.push_back(problem_of(gaussian_array(random, rows, weight.rows(), type), weight, {},
                                gaussian_array(random, 1, weight.columns(), type)));
}

TEST_P(TransposedFormats, TheIdentityGivesTheWeight) {
  const Weight weight = arbitrary_weight(random, format, 19, fitting(format, 500));
  const auto identity = [](auto row, auto column) { return row == column ? 1.0F : 0.0F; };
  for (const int rows : {2, 19}) {
    const Problem problem = problem_of(make_array(rows, 19, identity), weight);
    const Array y = problem.run(backend, Precision::Exact, DType::Float32);
    EXPECT_TRUE(problem.accepts(y, Precision::Exact));
  }
}

TEST_P(TransposedFormats, SumsRunAcrossTiles) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 150, 256);
    for (const int rows : {1, 9}) add_problem(problems, random, weight, rows);
  });
}

TEST_P(TransposedFormats, NothingOutsideAViewLeaksIn) {
  expect_all_accurate([&](Problems& problems) {
    const Weight view = view_amid_poison(random, format, {5, 37}, {261, 330});
    for (const int rows : few_and_many_rows) add_problem(problems, random, view, rows);
  });
}

TEST_P(Transposed, RowCounts) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 83, 96);
    for (const int rows : {1, 2, 7, 8, 9, 12, 13, 16, 17, 32, 33, 49, 530})
      add_problem(problems, random, weight, rows);
  });
}

TEST_P(Transposed, RowViews) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 700, 32);
    for (const int begin : {0, 15, 21}) {
      for (const int rows : {0, 1, 16, 17, 32, 33, 113, 128, 129, 256, 257, 679}) {
        for (const int batch : few_and_many_rows)
          add_problem(problems, random, weight.slice_rows(begin, begin + rows), batch);
      }
    }
  });
}

TEST_P(Transposed, ColumnViews) {
  const Problems& all = shared([&](Problems& problems) {
    const Weight weight = arbitrary_weight(random, format, 40, 1280);
    for (const int begin : {0, 17, 31, 96}) {
      for (const int columns : {0, 1, 16, 33, 64, 65, 1100}) {
        for (const int rows : few_and_many_rows)
          add_problem(problems, random, weight.slice_columns(begin, begin + columns), rows);
      }
    }
  });
  // One thread takes the widest tasks.
  for (const Problem& problem : all) {
    for (const Precision precision : precisions) {
      const Array y =
          problem.run(backend, precision, problem.input_type(), Order::Padded, Threads(1));
      EXPECT_TRUE(problem.accepts(y, precision));
    }
  }
}

TEST_P(Transposed, AnyTypesAndStrides) {
  const Weight weight = arbitrary_weight(random, format, 37, 32).scaled(-0.3F);
  std::size_t turn = 0;
  for (const Order order : input_orders) {
    for (const DType type : all_types) {
      for (const int rows : few_and_many_rows) {
        const Problem problem = problem_of(gaussian_array(random, rows, 37, type, order), weight,
                                           {}, gaussian_array(random, 1, 32, type, order));
        for (const DType output : all_types)
          expect_accurate(problem, output, output_orders.at(turn++ / 5 % output_orders.size()));
      }
    }
  }
}

TEST_P(Transposed, KeepsTheContractOnHeavyTails) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = heavy_tailed_weight(random, format, 300, 256);
    for (const int rows : few_and_many_rows) {
      for (const DType type : all_types) {
        const auto value = [&](auto, auto) { return random.student(); };
        problems.push_back(
            problem_of(make_array(rows, 300, value, type), weight, {Scope::Call, gaussian_bound}));
      }
    }
  });
}

TEST_P(Transposed, ExtremeRowsLeaveTheirNeighboursAlone) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 70, 256);
    constexpr std::array sizes{1e-30F, NAN, 1.0F, 1e37F, 0.0F, INFINITY, 1e-20F};
    for (const int rows : {7, 35}) {
      for (const DType type : {DType::Float32, DType::BFloat16}) {
        const auto value = [&](auto row, auto column) {
          const float size = sizes.at(row % sizes.size());
          return std::isfinite(size) || column == 69 - row ? size * random.gaussian() : 1.0F;
        };
        problems.push_back(problem_of(make_array(rows, 70, value, type), weight));
      }
    }
  });
}

}  // namespace
}  // namespace packmul::test
