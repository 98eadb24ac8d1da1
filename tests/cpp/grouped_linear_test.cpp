// Stacks of experts, and the product that routes rows to them.

#include <gmock/gmock.h>

#include "support/additions.hpp"
#include "support/errors.hpp"
#include "support/fixtures.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;
using Experts = std::vector<std::int64_t>;

ONE_FORMAT_SUITE(GroupedLinear, "q4_0");

constexpr std::int64_t count = 5;
constexpr std::int64_t outputs = 70;
constexpr std::int64_t inputs = 256;

/// Uneven: the first expert is in demand, the last gets nothing, and some rows get no expert.
Experts random_experts(Random& random, std::int64_t rows) {
  Experts experts(rows);
  for (std::int64_t& it : experts) it = random.below(2) == 0 ? 0 : random.below(count) - 1;
  return experts;
}

Array picked(const Array& all, const Experts& rows, std::int64_t repeats = 1) {
  const auto value = [&](auto row, auto column) { return all.get(rows[row] / repeats, column); };
  return make_array(std::ssize(rows), all.columns(), value, all.type());
}

/// Against float64, and against the bits of `linear`, with each expert cut from `whole`.
void expect_routed(const Array& x, const Weight& whole, const Experts& experts, const Array& y,
                   const Array& biases, const GroupedOptions& options) {
  EXPECT_TRUE(y.gaps_untouched());
  for (std::int64_t expert = -1; expert < count; ++expert) {
    Experts rows;
    for (std::int64_t row = 0; row < y.rows(); ++row) {
      if (experts[row] == expert) rows.push_back(row);
    }
    const Array found = picked(y, rows);
    if (expert < 0) {
      EXPECT_THAT(found.values(), testing::Each(0.0F));
    }
    if (expert < 0 || rows.empty()) continue;
    const Problem problem(picked(x, rows, y.rows() / x.rows()),
                          whole.slice_rows(expert * outputs, (expert + 1) * outputs), {},
                          picked(biases, {expert}), {.transposed = options.transposed});
    EXPECT_TRUE(problem.accepts(found, options.precision));
    EXPECT_TRUE(found == problem.run(options.backend, options.precision, y.type())) << expert;
  }
}

TEST_P(GroupedLinear, EachRowMeetsItsExpert) {
  const Weight base = gaussian_weight(random, format, count * outputs, inputs);
  int turn = 0;
  for (const unsigned kinds : {0U, all_additions}) {
    const Weight whole = with_random_additions(random, base, kinds).weight;
    for (const auto& [tokens, repeats] : {Range{1, 4}, {7, 2}, {130, 1}}) {
      for (const bool transposed : {false, true}) {
        for (const Precision precision : precisions) {
          const DType type = kinds == 0 ? all_types.at(++turn % 3) : DType::Float32;
          const Array x = gaussian_array(random, tokens, transposed ? outputs : inputs, type,
                                         input_orders.at(turn % 6));
          const Array biases = gaussian_array(random, count, transposed ? inputs : outputs);
          const Experts experts = random_experts(random, std::int64_t{tokens} * repeats);
          const GroupedOptions options{biases.input(), precision, backend, transposed};
          Array y(std::ssize(experts), biases.columns(), type, output_orders.at(turn % 5));
          grouped_linear(x.input(), whole.stacked(count), experts, y.output(), options, Threads(3));
          expect_routed(x, whole, experts, y, biases, options);
        }
      }
    }
  }
}

TEST_P(GroupedLinear, FewTokensGetTheBitsThatTheyGetAlone) {
  const Weight stack = gaussian_weight(random, format, count * outputs, inputs).stacked(count);
  const Array x = varied_rows(random, 16, inputs);
  Experts experts;
  for (int token = 0; token < 16; ++token) experts.insert(experts.end(), {1 + random.below(4), 0});
  Array together(32, outputs);
  grouped_linear(x.input(), stack, experts, together.output(), {.backend = backend}, Threads(2));
  for (std::int64_t token = 0; token < 16; ++token) {
    Array alone(2, outputs);
    grouped_linear(picked(x, {token}).input(), stack, std::span(experts).subspan(2 * token, 2),
                   alone.output(), {.backend = backend}, Threads(1));
    EXPECT_TRUE(alone == picked(together, {2 * token, 2 * token + 1})) << token;
  }
}

TEST(Stack, IdleThreadsHelpWithoutChangingAResult) {
  Random random;
  const Weight stack = arbitrary_weight(random, Format("q4_k"), 3 * 1024, 1024).stacked(3);
  const Array x = gaussian_array(random, 200, 1024);
  Experts experts(200, 1);
  experts[7] = 0;
  experts[90] = 2;
  const auto run = [&](int threads) {
    Array y(200, 1024);
    grouped_linear(x.input(), stack, experts, y.output(), {}, Threads(threads));
    return y;
  };
  const Array first = run(2);  // which also measures the profiles
  for (const int threads : {1, 2, 3, 8}) EXPECT_TRUE(run(threads) == first) << threads;
}

TEST(Stack, ASliceCutsEveryExpertAndSeparateWeightsServeToo) {
  Random random;
  const Weight whole = gaussian_weight(random, Format("q8_0"), 3 * 40, 64);
  const Weight ups = whole.stacked(3).slice_rows(20, 40).slice_columns(0, 50);
  EXPECT_EQ(ups.experts(), 3);
  std::vector<Weight> separate;
  for (std::int64_t i = 0; i < 3; ++i) {
    separate.push_back(whole.slice_rows(40 * i + 20, 40 * i + 40).slice_columns(0, 50));
    EXPECT_TRUE(dequantized(ups.expert(i)) == dequantized(separate.back()));
  }
  EXPECT_TRUE(dequantized(whole.stacked(2, 5, 80).expert(1)) ==
              dequantized(whole.slice_rows(80, 85)));

  const Array x = gaussian_array(random, 4, 50);
  const Experts experts{2, 0, 2, 1};
  Array of_stack(4, 20);
  Array of_list(4, 20);
  grouped_linear(x.input(), ups, experts, of_stack.output());
  grouped_linear(x.input(), separate, experts, of_list.output());
  EXPECT_TRUE(of_stack == of_list);
  grouped_linear({nullptr, 0, 50}, ups, {}, {nullptr, 0, 20});
}

TEST(Stack, BadCallsAreRefused) {
  Random random;
  const Weight whole = gaussian_weight(random, Format("q8_0"), 12, 32);
  const Weight stack = whole.stacked(3);
  EXPECT_THAT(ERROR_OF(whole.stacked(5)), HasSubstr("12 rows do not make 5 equal matrices"));
  EXPECT_THAT(ERROR_OF(whole.stacked(0)), HasSubstr("do not make 0"));
  EXPECT_THAT(ERROR_OF(whole.stacked(3, 4, 5)), HasSubstr("not within the weight's 12 rows"));
  EXPECT_THAT(ERROR_OF(stack.expert(3)), HasSubstr("index 3 is out of range"));
  EXPECT_THAT(ERROR_OF(dequantized(stack)), HasSubstr("not a stack of 3"));
  EXPECT_THAT(ERROR_OF(blocks_of(stack)), HasSubstr("not a stack of 3"));

  const Array x = gaussian_array(random, 2, 32);
  Array y(2, 4);
  Array three(3, 4);
  const auto routed = [&](const auto& weights, const Experts& experts, Array& to,
                          const GroupedOptions& options = {}) {
    return ERROR_OF(grouped_linear(x.input(), weights, experts, to.output(), options));
  };
  EXPECT_THAT(ERROR_OF(linear(x.input(), stack, y.output())), HasSubstr("not a stack of 3"));
  EXPECT_THAT(routed(whole, {0, 0}, y), HasSubstr("no stack"));
  EXPECT_THAT(routed(stack, {0, 3}, y), HasSubstr("expert 3 is out of range for 3"));
  EXPECT_THAT(routed(stack, {-2, 0}, y), HasSubstr("expert -2 is out of range"));
  EXPECT_THAT(routed(stack, {0}, y), HasSubstr("need as many experts, not 1"));
  EXPECT_THAT(routed(stack, {0, 0, 0}, three), HasSubstr("no multiple of the input's 2"));
  EXPECT_THAT(routed(stack.slice_rows(0, 3), {0, 0}, y), HasSubstr("output must be 2 x 3"));
  EXPECT_THAT(routed(stack, {0, 0}, y, {.biases = x.input()}), HasSubstr("biases must be 3 x 4"));
  EXPECT_THAT(routed(std::vector{stack.expert(0), whole}, {0, 0}, y),
              HasSubstr("matrix of 4 x 32"));
}

}  // namespace
}  // namespace packmul::test
