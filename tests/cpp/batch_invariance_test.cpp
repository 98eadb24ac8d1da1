// Up to 16 rows, a row's result has the same bits whatever its neighbours, and however many.

#include <algorithm>

#include "support/additions.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

LINEAR_SUITE(BatchInvariance);

constexpr int most_rows = 16;

void expect_invariant(Random& random, const Weight& weight, LinearOptions options,
                      bool transposed) {
  const std::int64_t inputs = transposed ? weight.rows() : weight.columns();
  const std::int64_t outputs = transposed ? weight.columns() : weight.rows();
  const std::vector<float> x = varied_rows(random, most_rows, inputs).values();
  const auto in_batches_of = [&](int size) {
    std::vector<float> y(most_rows * outputs);
    for (int first = 0; first < most_rows; first += size) {
      const int rows = std::min(size, most_rows - first);
      (transposed ? transposed_linear : linear)({&x[first * inputs], rows, inputs}, weight,
                                                {&y[first * outputs], rows, outputs}, options,
                                                Threads());
    }
    return y;
  };
  for (const Precision precision : precisions) {
    options.precision = precision;
    const std::vector<float> alone = in_batches_of(1);
    for (const int size : {2, 4, 5, 9, 13, 16}) {
      EXPECT_TRUE(in_batches_of(size) == alone)
          << size << " rows, precision " << static_cast<int>(precision);
    }
  }
}

TEST_P(BatchInvariance, Forward) {
  const auto value = [&](auto, auto at) {
    return at % 2 == 0 ? 0 : weight_size * random.gaussian();
  };
  const Weight weight = Weight::quantize(make_array(40, 512, value).input(), format);
  expect_invariant(random, weight, {.backend = backend}, false);
  const Weight other = arbitrary_weight(random, format, 83, fitting(format, 1100));
  expect_invariant(random, other, {.backend = backend}, false);
}

ONE_FORMAT_SUITE(BatchInvarianceOfTerms, "q4_0");

TEST_P(BatchInvarianceOfTerms, ViewsAdaptersAndTransposes) {
  const Weight view =
      gaussian_weight(random, format, 150, 320).slice_rows(3, 149).slice_columns(5, 300);
  const Adapters adapters = gaussian_adapters(random, view, 20);
  const LowRank term{adapters.down.input(), adapters.up.input(), adapters.gains.first_row()};
  for (const bool transposed : {false, true})
    expect_invariant(random, view, {.backend = backend, .low_rank = term}, transposed);
}

TEST_P(BatchInvarianceOfTerms, AWeightsAdditions) {
  const Weight base = gaussian_weight(random, format, 150, 320);
  for (const unsigned kinds : {a_delta, an_order, all_additions}) {
    const Weight weight = with_random_additions(random, base, kinds).weight;
    for (const bool transposed : {false, true})
      expect_invariant(random, weight, {.backend = backend}, transposed);
  }
}

}  // namespace
}  // namespace packmul::test
