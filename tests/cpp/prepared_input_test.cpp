// Weights that share a prepared input get what `linear` gives each of them.

#include <gmock/gmock.h>

#include "support/additions.hpp"
#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

LINEAR_SUITE(SharedInput);
ONE_FORMAT_SUITE(SharedInputOfAnyWeights, "q4_k");

constexpr std::int64_t inputs = 512;

/// It cancels some of `varied_rows`, which then fail its check and not its neighbours'.
Weight without_even_columns(Random& random, Format format) {
  const auto value = [&](auto, auto at) {
    return at % 2 == 0 ? 0 : weight_size * random.gaussian();
  };
  return Weight::quantize(make_array(40, inputs, value).input(), format);
}

void expect_bits_of_linear(PreparedInput& input, const std::vector<Weight>& weights, const Array& x,
                           const LinearOptions& common, int threads, DType type) {
  Random random;
  input.prepare(x.input(), Threads(threads));
  std::vector<Array> added;
  std::vector<Array> outputs;
  for (const Weight& weight : weights) {
    added.push_back(gaussian_array(random, x.rows(), weight.rows()));
    outputs.emplace_back(x.rows(), weight.rows(), type);
  }
  std::vector<Epilogue> epilogues;
  epilogues.reserve(outputs.size());
  for (Array& y : outputs) epilogues.push_back({y.output()});
  epilogues.back().bias = added.back().first_row();
  epilogues.back().residual = added.back().input();
  input.multiply(epilogues, Threads(threads));

  for (std::size_t i = 0; i < weights.size(); ++i) {
    LinearOptions options = common;
    options.bias = epilogues[i].bias;
    options.residual = epilogues[i].residual;
    Array alone(x.rows(), weights[i].rows(), type);
    linear(x.input(), weights[i], alone.output(), options, Threads(1));
    EXPECT_TRUE(outputs[i] == alone) << "weight " << i << ", " << x.rows() << " rows";
    // Other products have run on this thread since.
    Array again(x.rows(), weights[i].rows(), type);
    input.multiply(i, {again.output(), options.bias, options.residual}, Threads(1));
    EXPECT_TRUE(again == alone) << "weight " << i << ", " << x.rows() << " rows";
  }
}

TEST_P(SharedInput, GivesTheBitsOfLinear) {
  const std::vector weights{arbitrary_weight(random, format, 150, inputs),
                            without_even_columns(random, format),
                            arbitrary_weight(random, format, 70, inputs)};
  for (const Precision precision : precisions) {
    PreparedInput input(weights, precision, backend);
    for (const std::int64_t rows : {16, 1, 70}) {
      expect_bits_of_linear(input, weights, varied_rows(random, rows, inputs),
                            {.precision = precision, .backend = backend}, 2, DType::Float32);
    }
  }
}

TEST_P(SharedInputOfAnyWeights, FormatsViewsAndAdditionsMayDiffer) {
  const Weight wide = gaussian_weight(random, format, 300, 1024);
  const Weight plain = wide.slice_columns(0, inputs);
  const Weight moved = with_random_additions(random, plain, a_scale | an_order | a_delta).weight;
  const std::vector weights{plain,
                            wide.slice_columns(7, 7 + inputs),
                            gaussian_weight(random, Format("q6_k"), 20, inputs),
                            moved.slice_rows(0, 100),
                            with_random_additions(random, plain, some_adapters).weight,
                            with_random_additions(random, plain, a_scale).weight,
                            plain.slice_rows(5, 5),
                            moved.slice_rows(100, 300)};
  for (const Precision precision : precisions) {
    PreparedInput input(weights, precision, backend);
    const LinearOptions options{.precision = precision, .backend = backend};
    for (const std::int64_t rows : {3, 300}) {
      const Array x = varied_rows(random, rows, inputs, DType::BFloat16);
      expect_bits_of_linear(input, weights, x, options, 3, DType::BFloat16);
      expect_bits_of_linear(input, weights, x, options, 1, DType::Float32);
    }
  }
}

TEST_P(SharedInputOfAnyWeights, LikeWeightsShareOneFormAndKeepTheContract) {
  const Weight all = gaussian_weight(random, format, 768, inputs);
  for (const unsigned kinds : {0U, a_scale | an_order}) {
    const Weight qkv = with_random_additions(random, all, kinds).weight;
    const std::vector weights{qkv.slice_rows(0, 256), qkv.slice_rows(256, 512),
                              qkv.slice_rows(512, 768)};
    for (const Precision precision : precisions) {
      PreparedInput input(weights, precision, backend);
      for (const std::int64_t rows : path_rows) {
        const Array x = gaussian_array(random, rows, inputs);
        input.prepare(x.input());
        EXPECT_EQ(input.forms(), 1) << rows;
        Array y(rows, 256);
        input.multiply(2, {y.output()});
        EXPECT_TRUE(Problem(x, weights[2], {Scope::Call}).accepts(y, precision));
      }
    }
  }
}

TEST_P(SharedInputOfAnyWeights, ItTurnsToOtherWeights) {
  const Weight wide = gaussian_weight(random, format, 40, 1024);
  const Weight narrow = gaussian_weight(random, Format("q8_0"), 20, 64);
  const std::vector<std::vector<Weight>> layers{
      {narrow},
      {wide, gaussian_weight(random, Format("q6_k"), 20, 1024), wide.slice_rows(3, 9)},
      {with_random_additions(random, narrow, a_scale).weight, narrow},
      {wide}};
  for (const Precision precision : precisions) {
    PreparedInput input(layers.back(), precision, backend);
    for (const std::int64_t rows : {3, 40}) {
      for (const std::vector<Weight>& weights : layers) {
        input.set_weights(weights);
        expect_bits_of_linear(input, weights, varied_rows(random, rows, weights[0].columns()),
                              {.precision = precision, .backend = backend}, 2, DType::Float32);
      }
    }
  }
}

TEST(PreparedInput, BadCallsAreRefused) {
  Random random;
  const Weight weight = gaussian_weight(random, Format("q8_0"), 4, 64);
  EXPECT_THAT(ERROR_OF(PreparedInput(std::span<const Weight>())), HasSubstr("at least one weight"));
  EXPECT_THAT(ERROR_OF(PreparedInput(std::vector{weight, weight.slice_columns(0, 9)})),
              HasSubstr("64 and 9 columns"));
  EXPECT_THAT(ERROR_OF(PreparedInput(std::vector{weight.stacked(2)})), HasSubstr("not a stack"));

  PreparedInput input(std::vector{weight, weight});
  const Array x = gaussian_array(random, 2, 64);
  Array y(2, 4);
  EXPECT_THAT(ERROR_OF(input.multiply(0, {y.output()})), HasSubstr("no input has been prepared"));
  input.prepare({nullptr, 0, 64});
  input.multiply(1, {Matrix{nullptr, 0, 4}});
  EXPECT_THAT(ERROR_OF(input.multiply(0, {y.output()})), HasSubstr("must be 0 x 4, not 2 x 4"));
  input.prepare(x.input());
  EXPECT_THAT(ERROR_OF(input.multiply(2, {y.output()})), HasSubstr("index 2 is out of range"));
  EXPECT_THAT(ERROR_OF(input.multiply(std::vector<Epilogue>{{y.output()}})),
              HasSubstr("2 weights need as many epilogues, not 1"));
  EXPECT_THAT(ERROR_OF(input.prepare(y.input())), HasSubstr("takes rows of 64 values"));
  EXPECT_THAT(ERROR_OF(input.multiply(0, {y.output()})), HasSubstr("no input has been prepared"));

  // Weights that are refused change nothing, and others need a new input.
  input.prepare(x.input());
  EXPECT_THAT(ERROR_OF(input.set_weights({})), HasSubstr("at least one weight"));
  EXPECT_THAT(ERROR_OF(input.set_weights(std::vector{weight, weight.slice_columns(0, 9)})),
              HasSubstr("64 and 9 columns"));
  input.multiply(1, {y.output()});
  input.set_weights(std::vector{weight});
  EXPECT_THAT(ERROR_OF(input.multiply(0, {y.output()})), HasSubstr("no input has been prepared"));
}

}  // namespace
}  // namespace packmul::test
