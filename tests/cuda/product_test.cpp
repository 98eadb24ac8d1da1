// The error contract, on ragged shapes, for each fused kernel.

#include <gmock/gmock.h>

#include <cmath>

#include "support.hpp"

namespace packmul::test {
namespace {

struct Extras {
  std::optional<Array> bias = std::nullopt;
  std::optional<Array> input_scale = std::nullopt;
  Order output = Order::Contiguous;
};

Array multiplied(const Array& x, const Weight& weight, Precision precision, const Extras& extras) {
  const OnDevice tiles(weight);
  Bytes scratch(cuda::scratch_bytes(*tiles, x.rows(), x.type(), precision, 0).value_or(0), 0xFF);
  Array y(x.rows(), weight.rows(), x.type(), extras.output);
  const auto divisors = extras.input_scale ? extras.input_scale->values() : std::vector<float>();
  cuda::Product product{x.input(), y.output(), {}, divisors.data(), precision, scratch.data()};
  if (extras.bias) product.bias = extras.bias->first_row();
  cuda::linear(*tiles, product, {});
  return y;
}

class CudaProduct : public FormatTest {
 protected:
  /// Between them, these reach each kernel.
  static constexpr std::array<std::pair<int, Precision>, 4> paths{
      {{1, Precision::Fast}, {3, Precision::Fast}, {2, Precision::Exact}, {33, Precision::Fast}}};

  CudaProduct() { cuda::emulation::use(hopper); }

  static void expect_accurate(const Array& x, const Weight& weight, Precision precision,
                              Tolerance tolerance = {}, const Extras& extras = {}) {
    const Problem problem(x, weight, tolerance, extras.bias, {.input_scale = extras.input_scale});
    EXPECT_TRUE(problem.accepts(multiplied(x, weight, precision, extras), precision));
  }

  [[nodiscard]] bool is_fused(int rows, DType type) const {
    return rows <= 4 || (type == DType::BFloat16 && !format.is_sparse());
  }

  template <class Value>
  void expect_each_path(const Weight& weight, Value value, Tolerance tolerance = {}) const {
    for (const auto& [rows, precision] : paths) {
      if (!is_fused(rows, DType::BFloat16)) continue;
      const DType type = rows >= 3 ? DType::BFloat16 : DType::Float32;  // for tensor cores
      expect_accurate(make_array(rows, weight.columns(), value, type), weight, precision,
                      tolerance);
    }
  }
};

INSTANTIATE_TEST_SUITE_P(, CudaProduct, testing::ValuesIn(tested_formats()),
                         testing::PrintToStringParamName());

TEST_P(CudaProduct, GaussianInEachType) {
  const Weight weight = gaussian_weight(random, format, 70, fitting(format, 200));
  for (const DType type : all_types) {
    for (const auto& [rows, precision] : paths) {
      if (!is_fused(rows, type)) continue;
      const Scope scope = rows > 1 ? Scope::Call : Scope::AnySize;
      expect_accurate(gaussian_array(random, rows, weight.columns(), type), weight, precision,
                      {scope, gaussian_bound});
    }
  }
}

TEST_P(CudaProduct, HeavyTails) {
  const Weight weight = heavy_tailed_weight(random, format, 18, fitting(format, 500));
  for (const Distribution activations : {&Random::gated, &Random::relu, &Random::student})
    expect_each_path(weight, [&](auto, auto) { return (random.*activations)(); });
}

TEST_P(CudaProduct, OutlierChannelsWithZeroWeights) {
  const auto is_outlier = [](auto column) { return column % 32 == column / 32 * 3; };
  const auto value = [&](auto, auto at) {
    return is_outlier(at) ? 0 : weight_size * random.gaussian();
  };
  const Weight weight = Weight::quantize(make_array(96, 256, value).input(), format);
  const auto input = [&](auto, auto at) { return random.gaussian() * (is_outlier(at) ? 1e3F : 1); };
  expect_each_path(weight, input, {Scope::Call});
}

TEST_P(CudaProduct, LongRowsGiveEachWarpSeveralTurns) {
  cuda::emulation::use({90, 1, true});
  const Weight weight =
      arbitrary_weight(random, format, 3, fitting(format, format.is_sparse() ? 9300 : 2100));
  expect_each_path(weight, [&](auto, auto) { return random.gaussian(); });
}

TEST_P(CudaProduct, SeveralLayersOfRows) {
  const Weight weight = arbitrary_weight(random, format, 33, fitting(format, 70));
  const auto most = [&](int rows) { return format.is_sparse() ? 4 : rows; };
  cuda::emulation::use(ampere);
  expect_accurate(gaussian_array(random, most(43), weight.columns(), DType::BFloat16), weight,
                  Precision::Exact, {Scope::Call});
  cuda::emulation::use(turing);
  expect_accurate(gaussian_array(random, most(7), weight.columns(), DType::BFloat16), weight,
                  Precision::Fast);
}

TEST_P(CudaProduct, ViewsAmidPoisonWithBiasAndInputScale) {
  int turn = 0;
  for (const Range& columns : {Range{256, 512}, {263, 500}, {496, 497}, {240, 528}}) {
    const Weight view = view_amid_poison(random, format, {13 + turn, 35}, columns).scaled(-1.7F);
    for (const auto& [rows, precision] : paths) {
      const DType type = rows > 4 ? DType::BFloat16 : all_types.at(++turn / 3 % 3);
      if (!is_fused(rows, type)) continue;
      const auto positive = [&](auto, auto) { return 0.2F + random.uniform(); };
      expect_accurate(gaussian_array(random, rows, view.columns(), type, input_orders.at(turn % 8)),
                      view, precision, {},
                      {gaussian_array(random, 1, view.rows(), all_types.at(turn % 3),
                                      input_orders.at(turn % 7)),
                       make_array(1, view.columns(), positive), output_orders.at(turn % 6)});
    }
  }
}

TEST_P(CudaProduct, ExtremeCodesDoNotOverflow) {
  expect_each_path(extreme_weight(format, 256), [](auto, auto) { return -1.0F; }, {Scope::Output});
}

TEST_P(CudaProduct, HugeAndTinyRows) {
  const Weight weight = gaussian_weight(random, format, 9, 256);
  for (const float size : {1e37F, 1e-36F}) {
    expect_each_path(weight,
                     [&](auto row, auto) { return (row == 1 ? 1 : size) * random.gaussian(); });
  }
}

TEST_P(CudaProduct, NanOrInfShowsInItsRowAlone) {
  const Weight weight = arbitrary_weight(random, format, 9, fitting(format, 70));
  for (const float poison : {NAN, -INFINITY}) {
    expect_each_path(weight, [&](auto row, auto column) {
      return row == 0 && column == 69 ? poison : random.gaussian();
    });
  }
}

/// The shapes and cards make blocks of each size, with and without a split of the columns.
TEST(CudaWarpgroupProduct, EachWayOfSharingTheWork) {
  struct Case {
    int rows, outputs, columns, multiprocessors;
  };
  Random random;
  for (const auto& [rows, outputs, columns, multiprocessors] : {Case{33, 70, 2048, 1},
                                                                {135, 270, 1024, 1},
                                                                {125, 190, 256, 1},
                                                                {34, 21, 4864, 40},
                                                                {70, 130, 2304, 9}}) {
    cuda::emulation::use({90, multiprocessors, true});
    const Weight weight = gaussian_weight(random, Format("q4_k"), outputs, columns).scaled(0.3F);
    const Array x = gaussian_array(random, rows, columns, DType::BFloat16);
    const Extras extras{gaussian_array(random, 1, outputs, DType::BFloat16)};
    const Problem problem(x, weight, {Scope::Row}, extras.bias);
    EXPECT_TRUE(problem.accepts(multiplied(x, weight, Precision::Exact, extras), Precision::Exact));
  }
}

TEST(CudaIntegerProduct, OutliersFarPastTheContractKeepTheRest) {
  cuda::emulation::use(hopper);
  Random random;
  const auto value = [&](auto, auto at) { return at == 77 ? 0 : random.gaussian(); };
  const Weight weight = Weight::quantize(make_array(200, 128, value).input(), Format("q8_0"));
  Array x = gaussian_array(random, 1, 128);
  x.set(0, 77, 3e6F);
  const Problem problem(x, weight, {Scope::Call, 0.002});
  EXPECT_TRUE(problem.accepts(multiplied(x, weight, Precision::Fast, {}), Precision::Fast));
}

TEST(CudaProductCancelling, ALargeMeanOnRowsThatSumToZero) {
  cuda::emulation::use(hopper);
  Random random;
  float last = 0;
  const auto opposite_pairs = [&](auto, auto column) {
    return last = column % 2 == 0 ? random.gaussian() : -last;
  };
  const Weight weight =
      Weight::quantize(make_array(64, 256, opposite_pairs).input(), Format("q8_0"));
  for (const int rows : {1, 3}) {
    for (const auto& [type, mean] : {std::pair{DType::Float32, 1e4F}, {DType::Float16, 100.0F}}) {
      const Array x = make_array(
          rows, 256, [&, mean = mean](auto, auto) { return mean + random.gaussian(); }, type);
      const Problem problem(x, weight, {Scope::Row});
      EXPECT_TRUE(problem.accepts(multiplied(x, weight, Precision::Fast, {}), Precision::Fast));
    }
  }
}

TEST(CudaProductErrors, ShapesThatDoNotFitAndTooManyRows) {
  Random random;
  const OnDevice weight(gaussian_weight(random, Format("q4_0"), 5, 64));
  const auto expect_refused = [&](const Array& x, Array y, const char* cause) {
    EXPECT_THAT(
        [&] {
          cuda::linear(*weight, {x.input(), y.output()}, {});
        },
        testing::ThrowsMessage<Error>(testing::HasSubstr(cause)));
  };
  cuda::emulation::use(hopper);
  expect_refused({1, 63}, {1, 5}, "do not fit");
  expect_refused({1, 64}, {2, 5}, "do not fit");
  expect_refused({2, 64, DType::BFloat16}, {2, 5}, "scratch");
  expect_refused({999, 64}, {999, 5}, "no fused kernel");
  EXPECT_FALSE(cuda::scratch_bytes(*weight, 999, DType::BFloat16, Precision::Fast, 0));
}

}  // namespace
}  // namespace packmul::test
