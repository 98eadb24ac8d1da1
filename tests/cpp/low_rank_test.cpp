// A low-rank term beside the weight. Its code is the same for every format.

#include <cmath>

#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

class LowRankTerm : public LinearTest {};
// In `fast` the first runs in int8, on whole records, and the second in float.
INSTANTIATE_TEST_SUITE_P(, LowRankTerm,
                         testing::Combine(testing::Values(Format("q4_k"), Format("bf16")),
                                          testing::ValuesIn(backends())),
                         format_and_backend_name);

constexpr std::array few_and_many_rows{3, 35};

void add_problem(std::vector<Problem>& problems, Random& random, const Weight& weight,
                 std::int64_t rows, const Adapters& adapters, bool transposed = false) {
  const DType type = all_types.at(problems.size() % 3);
  const std::int64_t inputs = transposed ? weight.rows() : weight.columns();
  const std::int64_t outputs = transposed ? weight.columns() : weight.rows();
  problems.emplace_back(gaussian_array(random, rows, inputs, type), weight, Tolerance{},
                        gaussian_array(random, 1, outputs, type), Variant{transposed, adapters});
}

TEST_P(LowRankTerm, Ranks) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 83, 512);
    for (const int rank : {0, 1, 16, 17, 32, 48, 64, 65, 130}) {
      const Adapters adapters = gaussian_adapters(random, weight, rank);
      for (const int rows : {2, 17}) add_problem(problems, random, weight, rows, adapters);
    }
  });
}

TEST_P(LowRankTerm, RowCounts) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 70, 256);
    const Adapters adapters = gaussian_adapters(random, weight, 16);
    for (const int rows : {1, 8, 9, 16, 17, 33, 70, 300})
      add_problem(problems, random, weight, rows, adapters);
  });
}

TEST_P(LowRankTerm, ViewsInBothDirections) {
  expect_all_accurate([&](Problems& problems) {
    for (const Range& columns : {Range{0, 45}, {256, 512}, {261, 600}, {7, 7}}) {
      const Weight view = view_amid_poison(random, format, {5, 38}, columns);
      const Adapters adapters = gaussian_adapters(random, view, 16);
      for (const int rows : few_and_many_rows) {
        for (const bool transposed : {false, true})
          add_problem(problems, random, view, rows, adapters, transposed);
      }
    }
  });
}

TEST_P(LowRankTerm, AnyTypesAndStrides) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 33, 256);
    for (const DType type : all_types) {
      for (const Order order : input_orders) {
        const Adapters adapters = gaussian_adapters(random, weight, 32, type, order);
        for (const int rows : {1, 17}) add_problem(problems, random, weight, rows, adapters);
      }
    }
  });
}

TEST_P(LowRankTerm, TheWeightsScaleLeavesItAlone) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 70, 256);
    const Adapters adapters = gaussian_adapters(random, weight, 8);
    for (const float scale : {-0.3F, 0.0F}) {
      for (const int rows : few_and_many_rows)
        add_problem(problems, random, weight.scaled(scale), rows, adapters);
    }
  });
}

// int8 refuses most of these rows, and takes outliers out of the rest.
TEST_P(LowRankTerm, ExtremeRowsLeaveTheirNeighboursAlone) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 50, 256);
    const Variant variant{.adapters = gaussian_adapters(random, weight, 20)};
    constexpr std::array sizes{1e-30F, NAN, 1.0F, 1e33F, 0.0F, INFINITY, 1e-10F};
    const auto value = [&](auto row, auto column) {
      const float size = sizes.at(row % sizes.size());
      if (column == row) return 50 * size;
      return (std::isfinite(size) ? size : 1.0F) * random.gaussian();
    };
    for (const int rows : {7, 11, 35}) {
      for (const DType type : {DType::Float32, DType::BFloat16}) {
        problems.emplace_back(make_array(rows, 256, value, type), weight, Tolerance{}, std::nullopt,
                              variant);
      }
    }
  });
}

ONE_FORMAT_SUITE(LowRankBatches, "q8_0");

TEST_P(LowRankBatches, MoreRowsThanOneBatchHolds) {
  expect_all_accurate([&](Problems& problems) {
    const Weight weight = gaussian_weight(random, format, 3, 32);
    add_problem(problems, random, weight, 30000, gaussian_adapters(random, weight, 2));
  });
}

}  // namespace
}  // namespace packmul::test
