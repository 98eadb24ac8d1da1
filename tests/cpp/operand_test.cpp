// Training's operands on every back end. The Python tests hold their codes against outside oracles.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "support/errors.hpp"
#include "support/fixtures.hpp"
#include "support/operands.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

double distance(const std::vector<float>& values, const std::vector<float>& expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error += std::pow(values[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

std::vector<float> product_of(const Array& a, bool transpose_a, const Array& b, bool transpose_b) {
  const std::int64_t depth = transpose_a ? a.rows() : a.columns();
  const std::vector<float> left = a.values();
  const std::vector<float> right = b.values();
  const auto sum = [&](std::int64_t row, std::int64_t column) {
    double total = 0;
    for (std::int64_t i = 0; i < depth; ++i) {
      total += double{left[transpose_a ? i * a.columns() + row : row * depth + i]} *
               right[transpose_b ? column * depth + i : i * b.columns() + column];
    }
    return static_cast<float>(total);
  };
  return make_array(transpose_a ? a.columns() : a.rows(), transpose_b ? b.rows() : b.columns(), sum)
      .values();
}

class Operands : public testing::TestWithParam<Backend> {
 protected:
  const Backend backend = GetParam();
  const Backend portable{"portable"};
  Random random;
};

INSTANTIATE_TEST_SUITE_P(, Operands, testing::ValuesIn(backends()),
                         [](const auto& it) { return "on_" + std::string(it.param.name()); });

TEST_P(Operands, CodesAreNearTheValuesAndTheSameEverywhere) {
  for (const Kind& kind : kinds) {
    for (const auto& [rows, columns] : {std::pair{131, 45}, {3, 1061}, {150, 1}}) {
      const Array values = gaussian_array(random, rows, columns, DType::BFloat16, Order::Padded);
      for (const bool down : {false, true}) {
        const Stored own(values, kind, down, {.backend = backend}, 3);
        const Stored plain(values, kind, down, {.backend = portable});
        EXPECT_TRUE(own.codes == plain.codes && own.scales == plain.scales);
        EXPECT_TRUE(own.decoded(backend) == plain.decoded(portable));
        EXPECT_LT(distance(own.decoded(backend).values(), values.values()),
                  kind.rounding_error * (columns == 1 ? 1.5 : 1));

        OperandOptions options{ScaleRule::Ceil, 7, 5, backend};
        const Stored stochastic(values, kind, down, options, 2);
        options.backend = portable;
        EXPECT_TRUE(stochastic.codes == Stored(values, kind, down, options).codes);
      }
    }
  }
}

TEST_P(Operands, ProductsAreExactInEveryDirection) {
  for (const Kind& kind : kinds) {
    for (int turn = 0; turn < 4; ++turn) {
      const auto [rows, depth, columns] = std::array<std::array<int, 3>, 4>{
          {{37, 300, 70}, {5, 33, 131}, {515, 35, 9}, {67, 270, 33}}}[turn];
      const bool transpose_a = turn > 1;
      const bool transpose_b = turn % 2 == 0;
      const Stored a(gaussian_array(random, transpose_a ? depth : rows, transpose_a ? rows : depth),
                     kind, transpose_a, {.backend = backend});
      const Stored b(
          gaussian_array(random, transpose_b ? columns : depth, transpose_b ? depth : columns),
          kind, !transpose_b, {.backend = backend});
      Array y(rows, columns, DType::Float32, output_orders[turn]);
      multiply({a.operand, transpose_a}, {b.operand, transpose_b}, y.output(), {.backend = backend},
               Threads(1));
      const auto expected =
          product_of(a.decoded(portable), transpose_a, b.decoded(portable), transpose_b);
      EXPECT_LT(distance(y.values(), expected), 1e-6) << &kind - kinds.data() << ", " << turn;
      EXPECT_TRUE(y.gaps_untouched());

      Array threaded(rows, columns, DType::Float32, output_orders[turn]);
      multiply({a.operand, transpose_a}, {b.operand, transpose_b}, threaded.output(),
               {.backend = backend}, Threads(3));
      EXPECT_TRUE(threaded == y);
    }
  }
}

TEST_P(Operands, IntegerSumsDoNotSaturate) {
  const auto extreme = [&](auto row, auto /*column*/) { return row % 2 == 0 ? 1.99F : -1.99F; };
  const Stored a(make_array(20, 256, extreme), kinds[5], false, {.backend = backend});
  Array y(20, 20);
  multiply({a.operand}, {a.operand, true}, y.output(), {.backend = backend});
  const auto sum = [](auto row, auto column) {
    return ((row + column) % 2 == 0 ? 256.0F : -256.0F) * 127 * 127 / 64 / 64;
  };
  EXPECT_TRUE(y == make_array(20, 20, sum));
}

TEST_P(Operands, AFactorMayBeFloatsInAnyOrder) {
  const Stored b(gaussian_array(random, 75, 21), kinds[0], true, {.backend = backend});
  for (const DType type : {DType::Float32, DType::BFloat16, DType::Float16}) {
    for (const Order order : input_orders) {
      const Array a = gaussian_array(random, 19, 75, type, order);
      Array y(19, 21);
      multiply({a.input()}, {b.operand}, y.output(), {.backend = backend});
      EXPECT_LT(distance(y.values(), product_of(a, false, b.decoded(portable), false)), 1e-6);
    }
  }
}

TEST_P(Operands, NotANumberReachesOnlyItsOwnOutputs) {
  for (const Kind& kind : {kinds[0], kinds[4], kinds[6], kinds[7]}) {
    Array values = gaussian_array(random, 20, 40);
    values.set(17, 39, INFINITY);
    EXPECT_LT(finite_peak(values.input(), backend), 6);
    const Stored a(values, kind, false, {.backend = backend});
    Array y(20, 20);
    multiply({a.operand}, {a.operand, true}, y.output(), {.backend = backend});
    for (int i = 0; i < 400; ++i)
      EXPECT_EQ(std::isnan(y.get(i / 20, i % 20)), i / 20 == 17 || i % 20 == 17);
  }
}

TEST(OperandErrors, NameTheCause) {
  Random random;
  const Array values = gaussian_array(random, 4, 64);
  const Stored a(values, kinds[0], false, {});
  Array y(4, 4);
  EXPECT_THAT(ERROR_OF(multiply({a.operand}, {a.operand}, y.output())), HasSubstr("do not fit"));
  EXPECT_THAT(ERROR_OF(multiply({a.operand, true}, {a.operand}, y.output())),
              HasSubstr("must be 64 x 64"));
  EXPECT_THAT(ERROR_OF(dequantize(a.operand, y.output())), HasSubstr("must be 4 x 64"));
  Operand broken = a.operand;
  broken.block_rows = 0;
  EXPECT_THAT(ERROR_OF(dequantize(broken, y.output())), HasSubstr("blocks of 0 x 32"));
  EXPECT_THAT(ERROR_OF(quantize_operands(y.input(), std::array{OperandCopy{a.operand}})),
              HasSubstr("cannot be 4 x 64"));
}

}  // namespace
}  // namespace packmul::test
