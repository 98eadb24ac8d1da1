// Attention against its definition. A page of a cache has 32 tokens, and a block of keys has 256.

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <limits>

#include "support/errors.hpp"
#include "support/operators.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

constexpr float nan = std::numeric_limits<float>::quiet_NaN();
constexpr float infinity = std::numeric_limits<float>::infinity();

struct Shape {
  std::int64_t tokens;
  std::int64_t queries;
  int head_size = 24;
  int heads = 2;
  int group = 2;
};

/// One sequence, whose queries are those of its last tokens.
struct Text {
  Text(Random& random, Shape shape)
      : head_size(shape.head_size),
        keys(gaussian_array(random, shape.tokens, shape.heads * head_size)),
        values(gaussian_array(random, shape.tokens, keys.columns())),
        queries(gaussian_array(random, shape.queries, shape.group * keys.columns())) {}

  void append_to(KvCache& cache, std::int64_t end, int threads = 1) const {
    cache.append(row_range(keys, cache.tokens(), end), row_range(values, cache.tokens(), end),
                 Threads(threads));
  }

  [[nodiscard]] Rows expected(const AttentionOptions& options = {},
                              std::span<const float> sinks = {}) const {
    return reference_attention(to_rows(queries), to_rows(keys), to_rows(values), head_size, options,
                               mask, sinks);
  }

  int head_size;
  Array keys;
  Array values;
  Array queries;
  Bytes mask;
};

class Attention : public OperatorTest {
 protected:
  [[nodiscard]] KvCache cache_of(const Text& text, std::int64_t tokens) const {
    KvCache cache(static_cast<int>(text.keys.columns() / text.head_size), text.head_size, precision,
                  backend);
    text.append_to(cache, tokens);
    return cache;
  }
  [[nodiscard]] KvCache cache_of(const Text& text) const {
    return cache_of(text, text.keys.rows());
  }

  static Array attend(const KvCache& cache, const Text& text, const AttentionOptions& options = {},
                      int threads = 2) {
    Array results(text.queries.rows(), text.queries.columns());
    attention(std::array{Queries{cache, text.queries.input(), results.output(), text.mask}},
              options, Threads(threads));
    return results;
  }

  [[nodiscard]] testing::AssertionResult is_right(const Text& text,
                                                  const AttentionOptions& options = {},
                                                  std::span<const float> sinks = {}) const {
    return is_near(attend(cache_of(text), text, options), text.expected(options, sinks),
                   attention_tolerance);
  }

  /// It reads back that text from its first token on, to 16 bits if it is `Fast`.
  void expect_holds(const KvCache& cache, const Text& text) const {
    const std::int64_t first = cache.first_token();
    Array keys(cache.tokens() - first, text.keys.columns());
    Array values = keys;
    cache.read(first, keys.output(), values.output());
    EXPECT_TRUE(is_near(keys, to_rows(copy_of_rows(text.keys, first, cache.tokens())),
                        is_exact ? 0 : 2e-4));
    EXPECT_TRUE(is_near(values, to_rows(copy_of_rows(text.values, first, cache.tokens())),
                        is_exact ? 0 : 0x1p-8));
  }
};

class Caches : public Attention {};

FOR_EACH_PRECISION_AND_BACKEND(Attention);
FOR_EACH_PRECISION_AND_BACKEND(Caches);

TEST_P(Attention, AnyHeadSize) {
  for (const int size : {1, 7, 32, 33, 80, 255, max_head_size}) {
    const Text text(random, {.tokens = 37, .queries = 3, .head_size = size, .heads = 3});
    EXPECT_TRUE(is_right(text)) << size;
    expect_holds(cache_of(text), text);
  }
}

TEST_P(Attention, ContextsCrossPagesAndBlocks) {
  for (const std::int64_t tokens : {1, 2, 31, 32, 33, 255, 256, 257, 513}) {
    const Text text(random, {.tokens = tokens, .queries = std::min<std::int64_t>(tokens, 3)});
    EXPECT_TRUE(is_right(text)) << tokens;
  }
}

TEST_P(Attention, AnyNumberOfQueries) {
  for (const std::int64_t queries : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 100}) {
    const Text text(random, {.tokens = queries + 1, .queries = queries, .heads = 1, .group = 1});
    EXPECT_TRUE(is_right(text)) << queries;
  }
}

TEST_P(Attention, HeadsShareKeys) {
  for (const int group : {1, 3, 7, 100}) {
    const Text text(random, {.tokens = 35, .queries = 2, .head_size = 8, .group = group});
    EXPECT_TRUE(is_right(text)) << group;
  }
}

TEST_P(Attention, TypesAndStridesMakeNoDifference) {
  std::size_t turn = 0;
  for (const DType type : all_types) {
    for (const Order order : input_orders) {
      Text text(random, {.tokens = 5, .queries = 3, .head_size = 19});
      for (Array* it : {&text.keys, &text.values, &text.queries})
        *it = gaussian_array(random, it->rows(), it->columns(), type, order);
      const KvCache cache = cache_of(text);
      Text floats = text;
      for (Array* it : {&floats.keys, &floats.values, &floats.queries})
        *it = make_array(it->rows(), it->columns(), std::bind_front(&Array::get, it));
      const Array plain = attend(cache_of(floats), floats);

      Array results(3, plain.columns(), type, output_orders[turn++ % output_orders.size()]);
      attention(std::array{Queries{cache, text.queries.input(), results.output()}});
      const auto value = std::bind_front(&Array::get, &plain);
      EXPECT_TRUE(results == make_array(3, plain.columns(), value, type, results.order()))
          << name_of(type) << ", " << name_of(order);
    }
  }
}

TEST_P(Attention, PaddingIsNotSeen) {
  // The second hides a whole block, and the first three queries of the last see nothing.
  for (const std::int64_t padding : {0, 260, 297}) {
    Text text(random, {.tokens = 300, .queries = 6});
    for (std::int64_t token = 0; token < 300; ++token)
      text.mask.push_back(token < padding || token % 7 == 5 ? 0 : 1 + token % 255);
    EXPECT_TRUE(is_right(text)) << padding;
    EXPECT_TRUE(is_right(text, {.window = 50})) << padding;
  }
}

TEST_P(Attention, AWindowHidesOldTokens) {
  const Text text(random, {.tokens = 270, .queries = 20, .head_size = 8});
  for (const std::int64_t window : {1, 2, 9, 32, 33, 256, 269})
    EXPECT_TRUE(is_right(text, {.window = window})) << window;
  EXPECT_TRUE(is_right(text, {.window = std::numeric_limits<std::int64_t>::max()}));
}

TEST_P(Attention, ScalesSoftCapsAndSinks) {
  Text text(random, {.tokens = 260, .queries = 6, .head_size = 16});
  EXPECT_TRUE(is_right(text, {.scale = 1.5F}));
  EXPECT_TRUE(is_right(text, {.soft_cap = 0.5F}));
  EXPECT_TRUE(is_right(text, {.scale = 1.5F, .soft_cap = 30}));

  const std::vector<float> numbers{6, -infinity, 200, 4.5F};
  const auto number = [&](auto, auto head) { return numbers[head]; };
  const Array sinks = make_array(1, 4, number, DType::BFloat16, Order::Spaced);
  EXPECT_TRUE(is_right(text, {.sinks = sinks.first_row()}, numbers));
  text.mask.assign(260, 1);
  std::fill_n(text.mask.begin() + 240, 16, 0);
  EXPECT_TRUE(is_right(
      text, {.scale = 0.5F, .window = 9, .soft_cap = 3, .sinks = sinks.first_row()}, numbers));
}

// In bfloat16, such keys would move each score by about 0.03.
TEST_P(Attention, WithoutCausalityAnyQueriesSeeAllButPadding) {
  for (const auto& [tokens, queries] : {std::pair{1, 5}, {33, 33}, {40, 110}, {257, 2}, {600, 3}}) {
    Text text(random, {.tokens = tokens, .queries = queries, .head_size = 32});
    EXPECT_TRUE(is_right(text, {.is_causal = false})) << tokens;
    for (const auto& [begin, end] : {std::pair{0, tokens / 3}, {tokens / 2, tokens}, {0, 0}}) {
      text.mask.assign(tokens, 0);
      std::fill(text.mask.begin() + begin, text.mask.begin() + end, 1);
      EXPECT_TRUE(is_right(text, {.is_causal = false})) << tokens << ", " << begin << ", " << end;
    }
  }
}

TEST_P(Attention, ARelativeBiasHoldsBeyondItsReach) {
  const Array table = gaussian_array(random, 7, 4);
  RelativeBias bias{table.input(), std::vector<std::int32_t>(41)};
  for (int i = 0; i < std::ssize(bias.buckets); ++i) bias.buckets[i] = (i * i + 3 * i) % 7;
  for (const bool is_causal : {false, true}) {
    for (const auto& [tokens, queries] : {std::pair{1, 1}, {70, 70}, {300, 1}, {290, 60}}) {
      const Text text(random, {.tokens = tokens, .queries = queries, .head_size = 8});
      EXPECT_TRUE(is_right(text, {.is_causal = is_causal, .bias = bias}))
          << is_causal << ", " << tokens;
    }
  }
}

TEST_P(Attention, KeysMayHaveALargeMean) {
  Text text(random, {.tokens = 100, .queries = 4, .head_size = 64});
  const auto key = [&](auto row, auto at) { return text.keys.get(row, at) + (at % 16 ? 0 : 100); };
  text.keys = make_array(100, text.keys.columns(), key);
  EXPECT_TRUE(is_near(attend(cache_of(text), text), text.expected(), is_exact ? 1e-4 : 0.01));
}

TEST_P(Attention, ScoresMayBeHugeOrZero) {
  Text text(random, {.tokens = 270, .queries = 3});
  EXPECT_TRUE(is_right(text, {.scale = 1e6F}));
  for (std::int64_t i = 0; i < text.queries.columns(); ++i) text.queries.set(1, i, 0);
  for (std::int64_t i = 0; i < text.keys.columns(); ++i) text.keys.set(268, i, 0);
  EXPECT_TRUE(is_right(text));
}

TEST_P(Attention, NanReachesOnlyTheHeadsThatSeeIt) {
  Text text(random, {.tokens = 270, .queries = 12});
  text.queries.set(2, 30, nan);
  text.keys.set(263, 3, nan);
  text.keys.set(100, 40, nan);
  text.mask.assign(270, 1);
  text.mask[100] = 0;
  EXPECT_TRUE(is_right(text));
  EXPECT_TRUE(is_right(text, {.window = 3, .soft_cap = 5}));
}

// A weight of zero does not hide such a value from a sum.
TEST_P(Attention, HiddenValuesNeedNotBeFinite) {
  for (const float bad : {nan, infinity}) {
    Text text(random, {.tokens = 40, .queries = 12, .heads = 1});
    text.mask.assign(40, 1);
    text.mask[29] = 0;
    const Array clean = attend(cache_of(text), text, {.window = 3});
    for (const std::int64_t token : {20, 29, 35}) text.values.set(token, 23, bad);
    const Array results = attend(cache_of(text), text, {.window = 3});
    for (std::int64_t row = 0; row < 12; ++row) {
      if (const std::int64_t token = 28 + row; token >= 35 && token < 38) {
        EXPECT_FALSE(std::isfinite(results.get(row, 23))) << row;
      } else {
        EXPECT_TRUE(copy_of_rows(results, row, row + 1) == copy_of_rows(clean, row, row + 1))
            << row;
      }
    }
  }
}

TEST_P(Attention, BitsDependNeitherOnThreadsNorOnOtherRows) {
  const Text text(random, {.tokens = 530, .queries = 40, .group = 3});
  const KvCache whole = cache_of(text);
  for (const std::int64_t window : {0, 250}) {
    const Array all = attend(whole, text, {.window = window}, 1);
    for (const int threads : {2, 5})
      EXPECT_TRUE(attend(whole, text, {.window = window}, threads) == all) << threads;

    KvCache growing = cache_of(text, 490);
    Text step = text;
    std::int64_t row = 0;
    for (const std::int64_t count : {1, 2, 7, 12, 1, 17}) {
      text.append_to(growing, 490 + row + count);
      step.queries = copy_of_rows(text.queries, row, row + count);
      EXPECT_TRUE(attend(growing, step, {.window = window}) == copy_of_rows(all, row, row + count))
          << row;
      row += count;
    }
  }
}

TEST_P(Attention, SequencesDoNotAffectEachOther) {
  std::vector<Text> texts;
  std::vector<KvCache> caches;
  std::vector<Array> results;
  for (const Shape shape : {Shape{300, 1}, {0, 0}, {60, 60}, {9, 0}, {257, 3}}) {
    const Text& text = texts.emplace_back(random, shape);
    caches.push_back(cache_of(text));
    results.emplace_back(shape.queries, text.queries.columns());
  }
  texts[2].mask.assign(60, 1);
  texts[2].mask[0] = 0;
  std::vector<Queries> all;
  all.reserve(texts.size());
  for (std::size_t i = 0; i < texts.size(); ++i)
    all.push_back({caches[i], texts[i].queries.input(), results[i].output(), texts[i].mask});
  attention(all, {}, Threads(3));
  for (std::size_t i = 0; i < texts.size(); ++i)
    EXPECT_TRUE(results[i] == attend(caches[i], texts[i])) << i;
}

TEST_P(Caches, HowTokensArriveMakesNoDifference) {
  const Text text(random, {.tokens = 300, .queries = 2});
  const Array expected = attend(cache_of(text), text);
  for (const std::int64_t step : {1, 31, 150}) {
    KvCache cache = cache_of(text, 0);
    cache.reserve(3 * step);
    while (cache.tokens() < 300)
      text.append_to(cache, std::min<std::int64_t>(300, cache.tokens() + step), 3);
    EXPECT_TRUE(attend(cache, text) == expected) << step;
    expect_holds(cache, text);
  }
}

TEST_P(Caches, ReadsAnyRangeIntoAnyMatrix) {
  const Text text(random, {.tokens = 40, .queries = 0, .head_size = 19});
  const KvCache cache = cache_of(text);
  Array keys(40, 38);
  Array values(40, 38);
  cache.read(0, keys.output(), values.output());
  for (const DType type : all_types) {
    for (const Order order : output_orders) {
      const auto part_of = [&](const Array& all) {
        return make_array(
            5, 38, [&](auto row, auto at) { return all.get(29 + row, at); }, type, order);
      };
      Array some_keys(5, 38, type, order);
      Array some_values = some_keys;
      cache.read(29, some_keys.output(), some_values.output());
      EXPECT_TRUE(some_keys == part_of(keys) && some_values == part_of(values))
          << name_of(type) << ", " << name_of(order);
    }
  }
}

TEST_P(Caches, TruncatedTokensLeaveNoTrace) {
  const auto poison = [](auto, auto) { return nan; };
  const Array junk = make_array(40, 48, poison);
  const Text longer(random, {.tokens = 70, .queries = 2});
  for (const std::int64_t kept : {0, 5, 6, 32, 33}) {
    KvCache cache = cache_of(longer, kept);
    cache.append(junk.input(), junk.input());
    cache.truncate(kept);
    EXPECT_EQ(cache.bytes(), cache_of(longer, kept).bytes());
    for (const std::int64_t end : {kept, kept + 1, kept + 2, std::int64_t{70}}) {
      longer.append_to(cache, end);
      if (end < 2) continue;
      EXPECT_TRUE(attend(cache, longer) == attend(cache_of(longer, end), longer))
          << kept << ", " << end;
    }
  }
}

TEST_P(Caches, AClearedOneStartsAnewAndLeavesItsCopies) {
  const Text first(random, {.tokens = 70, .queries = 1});
  const Text second(random, {.tokens = 101, .queries = 2});
  KvCache cache = cache_of(first, 32);
  const KvCache copy = cache;
  first.append_to(cache, 70);
  cache.clear();
  second.append_to(cache, 101);
  EXPECT_TRUE(is_near(attend(cache, second), second.expected(), attention_tolerance));
  expect_holds(copy, first);
}

TEST_P(Caches, CopiesGoTheirOwnWays) {
  const Text text(random, {.tokens = 80, .queries = 2});
  for (const std::int64_t common : {7, 32, 44, 45}) {
    Text other(random, {.tokens = 80, .queries = 2});
    for (std::int64_t i = 0; i < common * 48; ++i) {
      other.keys.set(i / 48, i % 48, text.keys.get(i / 48, i % 48));
      other.values.set(i / 48, i % 48, text.values.get(i / 48, i % 48));
    }
    KvCache original = cache_of(text, 45);
    KvCache copy = original;
    const KvCache untouched = original;
    copy.truncate(common);
    other.append_to(copy, 80);
    text.append_to(original, 80);
    expect_holds(original, text);
    expect_holds(copy, other);
    original.forget_before(80);
    EXPECT_EQ(untouched.tokens(), 45);
    expect_holds(untouched, text);
  }
}

TEST_P(Caches, OneMayBeAssignedAnotherOfAnyShape) {
  const Text narrow(random, {.tokens = 160, .queries = 0, .head_size = 8, .heads = 1});
  const Text wide(random, {.tokens = 200, .queries = 0, .head_size = 40});
  // Growing by steps leaves it with spare pages, which are too small for the other shape.
  KvCache cache = cache_of(narrow, 0);
  while (cache.tokens() < 160) narrow.append_to(cache, cache.tokens() + 32);
  cache = cache_of(wide, 10);
  wide.append_to(cache, 200);
  expect_holds(cache, wide);
}

TEST_P(Caches, AWindowNeedsNoForgottenTokens) {
  const Text text(random, {.tokens = 330, .queries = 4});
  const KvCache whole = cache_of(text);
  const std::size_t page_bytes = cache_of(text, 1).bytes();
  EXPECT_EQ(whole.bytes(), 11 * page_bytes);
  for (const std::int64_t first : {5, 64, 255, 256, 326}) {
    const AttentionOptions options{.window = 327 - first};
    KvCache forgetful = whole;
    KvCache late = cache_of(text, 0);
    for (KvCache* cache : {&forgetful, &late}) {
      cache->forget_before(first);
      cache->forget_before(first - 1);
      text.append_to(*cache, 330);
      EXPECT_EQ(cache->first_token(), first);
      EXPECT_EQ(cache->bytes(), (11 - first / 32) * page_bytes);
      EXPECT_TRUE(attend(*cache, text, options) == attend(whole, text, options)) << first;
      expect_holds(*cache, text);
    }
  }
}

TEST_P(Caches, OneGoesOnAfterForgettingAll) {
  const Text text(random, {.tokens = 70, .queries = 1});
  for (const std::int64_t tokens : {32, 41}) {
    KvCache cache = cache_of(text, tokens);
    cache.forget_before(1000);
    EXPECT_EQ(cache.first_token(), tokens);
    text.append_to(cache, 70);
    expect_holds(cache, text);
  }
}

TEST(CacheErrors, NameTheCause) {
  EXPECT_THAT(ERROR_OF(KvCache(0, 8)), HasSubstr("1 to 256 values, not 0 of 8"));
  EXPECT_THAT(ERROR_OF(KvCache(2, 0)), HasSubstr("not 2 of 0"));
  EXPECT_THAT(ERROR_OF(KvCache(2, 257)), HasSubstr("not 2 of 257"));

  KvCache cache(2, 4);
  Array rows(10, 8);
  Array narrow(10, 7);
  EXPECT_THAT(ERROR_OF(cache.append(rows.input(), narrow.input())),
              HasSubstr("append: keys and values must have equally many rows of 8, not 10 x 8 and "
                        "10 x 7"));
  EXPECT_THAT(ERROR_OF(cache.append(rows.input(), row_range(rows, 0, 9))), HasSubstr("and 9 x 8"));
  EXPECT_THAT(ERROR_OF(cache.append({nullptr, -1, 8}, {nullptr, -1, 8})), HasSubstr("not -1 x 8"));
  cache.append(rows.input(), rows.input());
  cache.append(rows.input(), rows.input());
  cache.forget_before(3);
  EXPECT_THAT(ERROR_OF(cache.read(3, narrow.output(), rows.output())),
              HasSubstr("read: keys and values must have"));
  EXPECT_THAT(ERROR_OF(cache.read(2, rows.output(), rows.output())),
              HasSubstr("holds tokens 3 up to 20, not 10 from 2 on"));
  EXPECT_THAT(ERROR_OF(cache.read(11, rows.output(), rows.output())), HasSubstr("from 11 on"));
  EXPECT_THAT(ERROR_OF(cache.truncate(2)), HasSubstr("3 up to 20, so it cannot end at 2"));
  EXPECT_THAT(ERROR_OF(cache.truncate(21)), HasSubstr("cannot end at 21"));
  EXPECT_EQ(cache.tokens(), 20);
}

TEST(AttentionErrors, NameTheCause) {
  Random random;
  const Text text(random, {.tokens = 6, .queries = 2, .head_size = 4});
  KvCache cache(2, 4);
  text.append_to(cache, 6);
  Array results(2, 16);
  const Queries good{cache, text.queries.input(), results.output()};
  const auto error = [](std::vector<Queries> all, const AttentionOptions& options = {}) {
    return ERROR_OF(attention(all, options));
  };
  const auto sized = [](const KvCache& of, std::int64_t rows, std::int64_t columns) {
    return Queries{of, {nullptr, rows, columns}, {nullptr, rows, columns}};
  };
  EXPECT_EQ(error({}), "(no error)");
  EXPECT_THAT(error({sized(cache, 2, 12)}),
              HasSubstr("queries of 12 values do not divide evenly among 2 heads of 4"));
  EXPECT_THAT(error({sized(cache, 2, 0)}), HasSubstr("queries of 0 values"));
  EXPECT_THAT(error({sized(cache, 7, 16)}), HasSubstr("7 queries cannot be the last of 6 tokens"));
  EXPECT_THAT(error({sized(cache, -1, 16)}), HasSubstr("-1 queries"));
  EXPECT_THAT(error({{cache, good.queries, {nullptr, 3, 16}}}),
              HasSubstr("results must be 2 x 16, not 3 x 16"));
  EXPECT_THAT(error({{cache, good.queries, good.results, Bytes(5, 1)}}),
              HasSubstr("the mask has 5 tokens, and the cache 6"));

  for (const float bad : {-1.0F, nan, infinity}) {
    EXPECT_THAT(error({good}, {.scale = bad}), HasSubstr("the scale must be positive"));
    EXPECT_THAT(error({good}, {.soft_cap = bad}), HasSubstr("soft cap must each be positive"));
  }
  EXPECT_THAT(error({good}, {.scale = 0.0F}), HasSubstr("positive, not 0"));
  EXPECT_THAT(error({good}, {.window = 2, .is_causal = false}), HasSubstr("only a causal one"));
  const auto biased = [&](std::int64_t heads, std::vector<std::int32_t> buckets, float cap = 0) {
    return error({good}, {.soft_cap = cap, .bias = {{{nullptr, 2, heads}, std::move(buckets)}}});
  };
  EXPECT_THAT(biased(3, {0}), HasSubstr("4 heads need as many columns of biases, not 3"));
  EXPECT_THAT(biased(4, {0, 1}), HasSubstr("an odd number of buckets"));
  EXPECT_THAT(biased(4, {0, 2, 1}), HasSubstr("each a row of its table"));
  EXPECT_THAT(biased(4, {0}, 1), HasSubstr("cannot go with a soft cap"));
  EXPECT_THAT(error({good}, {.window = -1}), HasSubstr("the window and"));
  EXPECT_THAT(error({good}, {.sinks = ConstVector{nullptr, 2}}),
              HasSubstr("4 heads need as many sinks, not 2"));

  EXPECT_THAT(error({good, sized(cache, 0, 8)}), HasSubstr("the same heads and precision"));
  for (const KvCache& other : {KvCache(1, 4), KvCache(2, 8), KvCache(2, 4, Precision::Exact)})
    EXPECT_THAT(error({good, sized(other, 0, 16)}), HasSubstr("the same heads and precision"));
  if (Backend().name() != "portable") {
    const KvCache portable(2, 4, Precision::Fast, Backend("portable"));
    EXPECT_THAT(error({good, sized(portable, 0, 16)}), HasSubstr("the same back end"));
  }

  cache.forget_before(2);
  EXPECT_THAT(error({good}), HasSubstr("has forgotten the tokens before 2"));
  EXPECT_THAT(error({good}, {.window = 4}), HasSubstr("has forgotten the tokens before 2"));
  EXPECT_EQ(error({good}, {.window = 3}), "(no error)");
}

}  // namespace
}  // namespace packmul::test
