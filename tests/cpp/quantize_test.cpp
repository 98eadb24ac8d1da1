// The Python tests compare the quantizers with ggml's. These need no peer.

#include <gmock/gmock.h>

#include <cmath>

#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

FORMAT_SUITE(Quantize);

double relative_error(const Array& values, Format format) {
  const std::vector<float> original = values.values();
  const std::vector<float> decoded = dequantized(Weight::quantize(values.input(), format)).values();
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < original.size(); ++i) {
    error += std::pow(double{decoded[i]} - original[i], 2);
    norm += std::pow(double{original[i]}, 2);
  }
  return std::sqrt(error / norm);
}

/// Each bit halves the error.
double gaussian_error_bound(Format format) {
  if (holds_floats(format)) return 0x1p-9;
  // These scale by the largest value, since they are meant for weights that have three levels.
  if (format.bits() < 2.5) return 0.9;
  // Its rule clips the largest values by up to a quarter.
  if (format.name() == "mxfp4") return 0.16;
  // Small floats spend bits on their range.
  if (format.name().find("fp") != std::string::npos && format.code_bits() > 4)
    return format.name().find("m2") != std::string::npos ? 0.07 : 0.055;
  // Wide groups take their scale from a rarer value.
  if (format.is_grouped())
    return (format.name() == "bnb_fp4" ? 2.3 : 2.9) * std::exp2(-format.code_bits());
  return 2.8 * std::exp2(-format.bits());
}

TEST_P(Quantize, GaussianErrorSuitsTheBitsAtAnySize) {
  for (const float size : {0.02F, 1.0F, 500.0F}) {
    const Array values = make_array(5, 1280, [&](auto, auto) { return size * random.gaussian(); });
    EXPECT_LT(relative_error(values, format), gaussian_error_bound(format)) << "size " << size;
  }
}

TEST_P(Quantize, ConstantsSurvive) {
  if (format.name().starts_with("iq1")) return;  // its entries are for values around zero
  for (const float constant : {0.37F, -0.37F}) {
    EXPECT_LT(relative_error(make_array(1, 256, [&](auto, auto) { return constant; }), format),
              0.02)
        << constant;
  }
}

TEST_P(Quantize, ZerosAndVanishingValuesDecodeToZero) {
  for (const float size : {0.0F, -0.0F, 1e-44F, 1e-38F, 1e-20F}) {
    const Array values = make_array(2, 256, [&](auto, auto) { return size * random.sign(); });
    const Weight weight = Weight::quantize(values.input(), format);
    EXPECT_THAT(dequantized(weight).values(), testing::Each(testing::FloatNear(0, 2 * size)));
  }
}

TEST_P(Quantize, TypesAndStridesDoNotChangeTheResult) {
  for (const DType type : all_types) {
    for (const Order order : input_orders) {
      const Array values = gaussian_array(random, 3, 256, type, order);
      const Array plain =
          make_array(3, 256, [&](auto row, auto column) { return values.get(row, column); });
      EXPECT_EQ(blocks_of(Weight::quantize(values.input(), format)),
                blocks_of(Weight::quantize(plain.input(), format)))
          << name_of(type) << ", " << name_of(order);
    }
  }
}

TEST_P(Quantize, EmptyWeightsKeepTheirShape) {
  EXPECT_EQ(Weight::quantize(Array(0, 256).input(), format).columns(), 256);
  EXPECT_EQ(Weight::quantize(Array(5, 0).input(), format).rows(), 5);
}

TEST_P(Quantize, NamesTheFirstNanOrInfOnAnyNumberOfThreads) {
  for (const float poison : {NAN, INFINITY, -INFINITY}) {
    Array values = make_array(35, 1280, [](auto, auto) { return 0.0F; });
    values.set(17, 1100, poison);
    values.set(33, 0, poison);
    const std::string expected = std::string("quantize: the weight holds ") +
                                 (std::isnan(poison) ? "NaN" : "Inf") + " at row 17, column 1100.";
    for (const int threads : {1, 3}) {
      EXPECT_EQ(ERROR_OF(Weight::quantize(values.input(), format, Threads(threads))), expected);
    }
  }
}

TEST_P(Quantize, NamesAValueThatIsTooLarge) {
  Array values = gaussian_array(random, 2, 512);
  values.set(1, 300, -3.4e38F);
  if (format.name() == "f32") {
    EXPECT_TRUE(dequantized(Weight::quantize(values.input(), format)) == values);
    return;
  }
  EXPECT_EQ(ERROR_OF(Weight::quantize(values.input(), format)),
            "quantize: the value -3.4e+38 at row 1, column 300 is too large for " +
                std::string(format.name()) + ".");
}

TEST_P(Quantize, LargeValuesAreRefusedOrAsAccurateAsSmallOnes) {
  // The MX rule takes the top eighth of these values down to 448, which alone is an error of 4.4%.
  const double bound = format.name() == "mxfp8" ? 0.06 : gaussian_error_bound(format);
  for (int exponent = 10; exponent < 127; exponent += exponent < 34 ? 1 : 23) {
    const auto value = [&](auto, auto) { return std::ldexp(2 * random.uniform() - 1, exponent); };
    const Array values = make_array(1, 256, value);
    try {
      EXPECT_LT(relative_error(values, format), bound) << "2^" << exponent;
    } catch (const Error& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("is too large"));
      EXPECT_GT(exponent, format.name() == "nvfp4" ? 11 : 15);
    }
  }
}

TEST_P(Quantize, ImportanceLowersTheErrorThatItWeighs) {
  if (holds_floats(format) || format.groups().scaling == Scaling::Block) return;
  const Array values = make_array(8, 512, [&](auto, auto) { return random.student(); });
  // Each half of the rows has its own, with some dead channels.
  const Array importance = make_array(2, 512, [&](auto, auto column) {
    return column % 50 == 0 ? 0 : std::exp(2 * random.gaussian());
  });
  const auto error = [&](const Weight& weight, int half) {
    const Array decoded = dequantized(weight);
    double sum = 0;
    for (int i = half * 4 * 512; i < (half + 1) * 4 * 512; ++i) {
      const double miss = decoded.get(i / 512, i % 512) - values.get(i / 512, i % 512);
      sum += importance.get(half, i % 512) * miss * miss;
    }
    return sum;
  };
  const Weight plain = Weight::quantize(values.input(), format);
  const Weight weighted = Weight::quantize(values.input(), format, importance.input());
  for (const int half : {0, 1}) EXPECT_LT(error(weighted, half), error(plain, half));
}

TEST_P(Quantize, AnyImportanceLeavesValuesFinite) {
  const auto value = [&](auto row, auto) {
    return std::ldexp(random.student(), -12 * static_cast<int>(row));
  };
  const Array values = make_array(12, 256, value);
  for (const float spread : {0.0F, 120.0F}) {
    const Array importance = make_array(1, 256, [&](auto, auto) {
      return spread * std::exp2(spread * (2 * random.uniform() - 1));
    });
    EXPECT_THAT(dequantized(Weight::quantize(values.input(), format, importance.input())).values(),
                testing::Each(testing::FloatNear(0, 1000)));
  }
}

TEST_P(Quantize, GridsDescribeTheValuesAndTakeOthers) {
  const Weight weight = gaussian_weight(random, format, 18, 1280);
  const int group = format.group_values();
  if (group == 0) {
    EXPECT_THAT(ERROR_OF(weight.grids({}, {})), testing::HasSubstr("has no groups"));
    return;
  }
  Array steps(18, 1279 / group + 1);
  Array origins(18, steps.columns());
  weight.grids(steps.output(), origins.output());
  const std::vector<float> levels = format.levels();
  const Array others = make_array(18, 1280, [&](auto row, auto column) {
    const float level = levels.at(random.below(std::ssize(levels)));
    return steps.get(row, column / group) * level + origins.get(row, column / group);
  });
  // With a zero point, the origin above was rounded on its own.
  EXPECT_THAT(
      dequantized(weight.rounded_from(others.input())).values(),
      testing::Pointwise(testing::FloatNear(format.is_grouped() ? 1e-7F : 0), others.values()));
}

TEST(Importance, IsChecked) {
  const auto error = [](std::int64_t rows, std::int64_t columns, float value) {
    const Array importance = make_array(rows, columns, [&](auto, auto) { return value; });
    return ERROR_OF(Weight::quantize(Array(4, 32).input(), Format("q8_0"), importance.input()));
  };
  EXPECT_THAT(error(1, 31, 1), testing::HasSubstr("31 values a row"));
  EXPECT_THAT(error(3, 32, 1), testing::HasSubstr("3 rows of importance"));
  for (const float value : {-1.0F, NAN, INFINITY})
    EXPECT_THAT(error(1, 32, value), testing::HasSubstr("finite and not negative"));
}

TEST(LowBitFormats, KeepWeightsThatHaveTheirLevels) {
  Random random;
  for (const std::string_view name : {"tq1_0", "tq2_0", "q2_0", "q1_0"}) {
    const auto value = [&](auto, auto) {
      return name != "q1_0" && random.below(3) == 0 ? 0.0F : 0.375F * random.sign();
    };
    const Array values = make_array(3, 512, value);
    EXPECT_TRUE(dequantized(Weight::quantize(values.input(), Format(name))) == values) << name;
  }
}

TEST(FloatFormats, RoundToNearestEven) {
  for (const auto& [name, type] : {std::pair{"f16", DType::Float16}, {"bf16", DType::BFloat16}}) {
    // Steps of a quarter of float16's last place hit ties of both types, subnormal ones too.
    const auto value = [](auto row, auto column) {
      return std::ldexp(static_cast<float>(4096 + column), static_cast<int>(row) - 39);
    };
    const Array values = make_array(42, 256, value);
    EXPECT_EQ(dequantized(Weight::quantize(values.input(), Format(name))).values(),
              make_array(42, 256, value, type).values());
  }
}

}  // namespace
}  // namespace packmul::test
