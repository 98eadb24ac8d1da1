// `sample` against a sort of the whole row. tests/python/test_sampler.py has transformers' warpers.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/errors.hpp"
#include "support/fixtures.hpp"
#include "support/random.hpp"

namespace packmul::test {
namespace {

using std::int64_t;
using testing::ElementsAre;
using testing::HasSubstr;

std::vector<float> scores_by_sorting(std::vector<float> scores, const Sampling& how) {
  for (float& it : scores) it /= how.temperature;
  std::vector<int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int64_t it) { return std::pair(scores[it], it); });
  const int64_t size = std::ssize(order);
  const float least = scores[order[how.top_k > 0 ? std::max<int64_t>(0, size - how.top_k) : 0]];
  std::ranges::replace_if(
      scores, [=](float it) { return it < least; }, -INFINITY);

  const double peak = scores[order.back()];
  double total = 0;
  for (const float it : scores) total += std::exp(it - peak);
  double sum = 0;
  for (int64_t i = 0; i < size - how.min_kept; ++i) {
    const double weight = std::exp(scores[order[i]] - peak);
    sum += weight;
    if (sum / total <= 1 - how.top_p || weight < how.min_p) scores[order[i]] = -INFINITY;
  }
  return scores;
}

TEST(Sample, KeepsWhatASortWouldAndDrawsTheSameFromItsScores) {
  const std::vector<Sampling> settings{{.temperature = 0.7F},
                                       {.top_k = 1},
                                       {.top_k = 9, .top_p = 0.81},
                                       {.temperature = 3, .top_k = 700, .min_p = 0.02},
                                       {.temperature = 1.3F, .top_p = 0.93},
                                       {.top_p = 0, .min_kept = 5},
                                       {.min_p = 0.9, .min_kept = 3}};
  Random random;
  for (const int64_t columns : {1, 13, 3001}) {
    for (const DType type : all_types) {
      const auto value = [&](auto, auto column) {
        return column % 7 == 3 ? -INFINITY : 2 * random.gaussian();
      };
      const Array logits = make_array(std::ssize(settings), columns, value, type, Order::Padded);
      const std::vector<float> values = logits.values();
      std::vector<float> expected;
      for (auto row = values.begin(); const Sampling& how : settings) {
        const auto kept = scores_by_sorting({row, row + columns}, how);
        expected.insert(expected.end(), kept.begin(), kept.end());
        row += columns;
      }
      const std::vector<Sampling> plain(settings.size());
      const auto tokens = sample({expected.data(), logits.rows(), columns}, plain);
      for (const Backend& backend : backends()) {
        std::vector<float> scores(values.size());
        EXPECT_EQ(sample(logits.input(), settings, scores, backend), tokens);
        EXPECT_EQ(scores, expected);
      }
    }
  }
}

TEST(Sample, ABiasOfMinusInfinityHidesAnyLogit) {
  const std::vector<float> logits{INFINITY, 2, NAN};
  const std::vector<std::pair<int64_t, float>> biases{{0, -INFINITY}, {2, -INFINITY}};
  const Sampling how{.temperature = 0, .biases = biases};
  EXPECT_EQ(sample({logits.data(), 1, 3}, {&how, 1}), std::vector<int64_t>{1});
}

TEST(Sample, AppliesBiasesAndThenPenalties) {
  const std::vector<float> logits{4, -4, 1, 8, 3};
  const std::vector<std::pair<int64_t, float>> biases{{2, 5}, {3, -INFINITY}};
  const std::vector<int64_t> text{0, 0, 99, -1, 1, 2, 2};
  const Sampling how{.temperature = 0,
                     .position = 3,
                     .biases = biases,
                     .text = text,
                     .repetition_penalty = 2,
                     .frequency_penalty = 0.25F,
                     .presence_penalty = 1};
  std::vector<float> scores(5);
  EXPECT_THAT(sample({logits.data(), 1, 5}, {&how, 1}, scores), ElementsAre(4));
  EXPECT_THAT(scores, ElementsAre(2, -9.25F, 1.5F, -INFINITY, 3));
}

TEST(Sample, NamesWhatIsWrong) {
  const auto error = [](std::vector<float> logits, const Sampling& how = {}) {
    return ERROR_OF(sample({logits.data(), 1, std::ssize(logits)}, {&how, 1}));
  };
  EXPECT_THAT(error({1, NAN}), HasSubstr("hold NaN"));
  EXPECT_THAT(error({1, INFINITY}), HasSubstr("is infinite"));
  EXPECT_THAT(error({-INFINITY, -INFINITY}), HasSubstr("no token is left"));
  EXPECT_THAT(error({}), HasSubstr("logits are 1 x 0"));
  EXPECT_THAT(error({1}, {.temperature = -1}), HasSubstr("temperature must be"));
  EXPECT_THAT(error({1}, {.top_k = -1}), HasSubstr("top_k must"));
  EXPECT_THAT(error({1}, {.top_p = NAN}), HasSubstr("top_p must be from 0 to 1"));
  EXPECT_THAT(error({1}, {.min_p = 2}), HasSubstr("min_p must be from 0 to 1, but is 2"));
  EXPECT_THAT(error({1}, {.min_kept = 0}), HasSubstr("min_kept must"));
  EXPECT_THAT(error({1}, {.repetition_penalty = 0}), HasSubstr("must be positive"));
  EXPECT_THAT(error({1}, {.presence_penalty = INFINITY}), HasSubstr("must be finite"));
  const std::pair<int64_t, float> bias{1, 0};
  EXPECT_THAT(error({1}, {.biases = {&bias, 1}}), HasSubstr("token 1 has a bias"));

  std::vector<float> row(2);
  const Sampling how;
  EXPECT_THAT(ERROR_OF(sample({row.data(), 2, 1}, {&how, 1})), HasSubstr("logits are 2 x 1"));
  EXPECT_THAT(ERROR_OF(sample({row.data(), 1, 1}, {&how, 1}, row)), HasSubstr("2 scores"));
}

}  // namespace
}  // namespace packmul::test
