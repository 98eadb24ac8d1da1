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

/// These reach each arithmetic of the term.
constexpr std::array few_and_many_rows{3, 17, 49};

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
      for (const int rows : few_and_many_rows)
        add_problem(problems, random, weight, rows, adapters);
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
        for (const int rows : {1, 48}) add_problem(problems, random, weight, rows, adapters);
      }
    }
  });
}

TEST_P(LowRankTerm, AnInputScaleComesBeforeEverything) {
  expect_all_accurate([&](Problems& problems) {
    const Weight view = gaussian_weight(random, format, 21, 768).slice_columns(70, 700);
    const auto scale = [&](auto, auto) { return std::exp(random.gaussian()); };
    for (const std::int64_t rows : path_rows) {
      Variant variant{.input_scale = make_array(1, 630, scale, DType::BFloat16)};
      if (rows != 3) variant.adapters = gaussian_adapters(random, view, 4);
      problems.emplace_back(gaussian_array(random, rows, 630), view, Tolerance{}, std::nullopt,
                            variant);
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
    for (const int rows : {7, 21, 49}) {
      for (const DType type : {DType::Float32, DType::BFloat16}) {
        problems.emplace_back(make_array(rows, 256, value, type), weight, Tolerance{}, std::nullopt,
                              variant);
      }
    }
  });
}

/// The term alone, beside a weight of zeros, and held to a bound that int8 would not keep.
void add_term(std::vector<Problem>& problems, Format format, const Array& x,
              const Adapters& adapters) {
  const auto zero = [](auto, auto) { return 0.0F; };
  problems.emplace_back(
      x, Weight::quantize(make_array(adapters.up.rows(), x.columns(), zero).input(), format),
      Tolerance{Scope::Call, 0.005}, std::nullopt, Variant{.adapters = adapters});
}

TEST_P(LowRankTerm, OutlierChannelsWithSmallWeights) {
  expect_all_accurate([&](Problems& problems) {
    for (const float size : {30.0F, 1000.0F}) {
      const auto channels = [&](float factor) {
        return [&, factor](auto, auto column) {
          return random.gaussian() * (column % 64 == 9 ? factor : 1.0F);
        };
      };
      add_term(problems, format, make_array(49, 512, channels(size)),
               {make_array(70, 512, channels(1 / size)), gaussian_array(random, 40, 70),
                gaussian_array(random, 1, 70)});
    }
  });
}

TEST_P(LowRankTerm, HowARanksSizeIsSharedOutCostsNoAccuracy) {
  expect_all_accurate([&](Problems& problems) {
    // Of down, up and the gain. The first has an adapter as training starts it.
    constexpr float sizes[][3]{
        {1e6F, 0, 1}, {1, 1, 1}, {1e-25F, 1, 1e25F}, {1e-4F, 1e4F, 1}, {1e20F, 1e-20F, 1}};
    const auto value = [&](auto rank, int part) {
      return sizes[rank % 5][part] * random.gaussian();
    };
    add_term(problems, format, gaussian_array(random, 49, 256),
             {make_array(20, 256, [&](auto rank, auto) { return value(rank, 0); }),
              make_array(40, 20, [&](auto, auto rank) { return value(rank, 1); }),
              make_array(1, 20, [&](auto, auto rank) { return value(rank, 2); })});
  });
}

TEST_P(LowRankTerm, IntegerSumsDoNotOverflow) {
  expect_all_accurate([&](Problems& problems) {
    const auto one = [](auto, auto) { return 1.0F; };
    add_term(problems, format, make_array(49, 512, one),
             {make_array(64, 512, one), make_array(16, 64, one), make_array(1, 64, one)});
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
