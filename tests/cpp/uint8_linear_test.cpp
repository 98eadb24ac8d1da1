// The product with uint8, against sums in int64.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "support/errors.hpp"
#include "support/fixtures.hpp"
#include "support/int8_weights.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

class Uint8 : public LinearTest {
 protected:
  Int8Values full_range(std::int64_t rows, std::int64_t columns) {
    return int8_values(random, format, rows, columns, [&] { return 256 * random.uniform() - 128; });
  }

  static std::int64_t sum_of(const ConstUint8Matrix& x, std::int64_t row, const Int8Values& weight,
                             std::int64_t output, std::int64_t first_column = 0) {
    const std::int8_t* codes = weight.codes.data() + output * weight.columns + first_column;
    std::int64_t sum = 0;
    for (std::int64_t i = 0; i < x.columns; ++i)
      sum += (x.data[row * x.row_stride + i * x.column_stride] - x.zero_point) * codes[i];
    return sum;
  }

  /// With scales of 1, the float outputs are the sums, rounded once.
  void expect_exact(const ConstUint8Matrix& x, Int8Values values, Range corner = {0, 0}) {
    std::ranges::fill(values.scales, 1.0F);
    const Weight weight = values.packed(format)
                              .slice_rows(corner.first, values.rows)
                              .slice_columns(corner.second, corner.second + x.columns);
    Array y(x.rows, weight.rows());
    uint8_linear(x, weight, y.output(), {.backend = backend});
    const auto sum = [&](auto row, auto output) {
      return static_cast<float>(sum_of(x, row, values, corner.first + output, corner.second));
    };
    EXPECT_TRUE(y == make_array(y.rows(), y.columns(), sum))
        << x.rows << " rows, " << weight.rows() << " x " << weight.columns();
  }
};

INSTANTIATE_TEST_SUITE_P(, Uint8,
                         testing::Combine(testing::Values(Format("int8"), Format("sparse_int8")),
                                          testing::ValuesIn(backends())),
                         format_and_backend_name);

TEST_P(Uint8, SumsAreExactOverTheFullRange) {
  for (const int rows : {1, 2, 3, 9, 20, 32, 57}) {
    const Bytes x = random.bytes(rows * 1101);
    expect_exact({x.data(), rows, 1101, 1, static_cast<int>(random.below(256))},
                 full_range(99, 1101));
  }
}

TEST_P(Uint8, AnySizes) {
  for (const auto& [rows, outputs, columns] : std::vector<std::array<int, 3>>{
           {0, 5, 7}, {4, 0, 7}, {1, 3, 0}, {5, 3, 0}, {7, 1, 1}, {150, 97, 33}, {1100, 20, 70}}) {
    const Bytes x = random.bytes(rows * columns);
    expect_exact({x.data(), rows, columns, 1, 3}, full_range(outputs, columns));
  }
}

TEST_P(Uint8, TheLargestSumsOfRowsTooLongForInt32) {
  for (const std::int64_t columns : {65536, 66601}) {
    Int8Values values = full_range(2, columns);
    std::fill_n(values.codes.begin(), columns, -128);
    std::fill_n(values.codes.begin() + columns, columns, 127);
    const Bytes x(columns, 255);
    for (const int rows : {1, 3}) expect_exact({x.data(), rows, columns, 1, 0, 0}, values);
  }
}

TEST_P(Uint8, ViewsAndStrides) {
  const Int8Values values = full_range(45, 1300);
  const Bytes x = random.bytes(11 * 1300);
  for (const int rows : {1, 11}) {
    expect_exact({x.data(), rows, 1300, 1, 200, 1, rows}, values, {19, 0});
    expect_exact({x.data(), rows, 250, 1, 17, 1300}, values, {3, 901});
  }
}

TEST_P(Uint8, RequantizesWithABias) {
  Int8Values values = full_range(70, 300);
  values.scales[5] = 0;
  values.scales[6] = 1e-40F;
  const Weight weight = values.packed(format).scaled(2);
  const Array bias = gaussian_array(random, 1, 70);
  for (const int rows : {1, 6, 19}) {
    const Bytes codes = random.bytes(rows * 300);
    const ConstUint8Matrix x{codes.data(), rows, 300, 0.01F, 120};
    for (const bool relu : {false, true}) {
      const Uint8Options options{bias.first_row(), relu, backend};
      Bytes y(rows * 70);
      Array floats(rows, 70);
      uint8_linear(x, weight, Uint8Matrix{y.data(), rows, 70, 0.02F, 101, 1, rows}, options);
      uint8_linear(x, weight, floats.output(), options);
      for (int i = 0; i < rows * 70; ++i) {
        const int row = i % rows;
        const int output = i / rows;
        const auto sum = static_cast<double>(sum_of(x, row, values, output));
        double value = sum * x.scale * 2 * values.scales[output] + bias.get(0, output);
        if (relu) value = std::max(value, 0.0);
        ASSERT_NEAR(y[i], std::clamp(value / 0.02F + 101, 0.0, 255.0), 0.501)
            << row << ", " << output;
        ASSERT_NEAR(floats.get(row, output), value, 1e-5);
      }
    }
  }
}

TEST(Uint8Errors, NameTheirCause) {
  Random random;
  const Bytes codes(64);
  Bytes y(4);
  const Weight weight = gaussian_weight(random, Format("int8"), 4, 64);
  const auto error = [&](const ConstUint8Matrix& x, const Weight& it, float scale = 1) {
    return ERROR_OF(uint8_linear(x, it, Uint8Matrix{y.data(), 1, 4, scale}));
  };
  EXPECT_THAT(error({codes.data(), 1, 63}, weight), HasSubstr("takes rows of 64 values"));
  EXPECT_THAT(error({codes.data(), 1, 64, 1, 256}, weight), HasSubstr("input zero point"));
  EXPECT_THAT(error({codes.data(), 1, 64}, weight, 0), HasSubstr("output scale"));
  EXPECT_THAT(error({codes.data(), 1, 64}, gaussian_weight(random, Format("q8_0"), 4, 64)),
              HasSubstr("int8 or sparse_int8, not q8_0"));
}

}  // namespace
}  // namespace packmul::test
