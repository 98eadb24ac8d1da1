// Whole programs: their sequences, pieces, caches and errors.

#include <gmock/gmock.h>

#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "support/errors.hpp"
#include "support/programs.hpp"

namespace packmul::test {
namespace {

using testing::HasSubstr;

constexpr float nan = std::numeric_limits<float>::quiet_NaN();
/// Two layers, with every operator.
Value add_decoder(Graph& graph, std::int64_t window = 0) {
  Random random;
  const auto linear = [&](const Value& x, std::int64_t outputs) {
    return graph.linear(x, gaussian_weight(random, Format("q8_0"), outputs, x.node.width), true);
  };
  Value x = graph.input(32);
  const Value cosines = graph.input(4);
  const Value sines = graph.input(4);
  for (const bool has_experts : {false, true}) {
    const Value in = graph.norm(x, 32);
    const Value queries = graph.rotary(linear(in, 32), 8, cosines, sines);
    const Value keys = graph.rotary(graph.norm(linear(in, 16), 8), 8, cosines, sines);
    const Value seen = graph.attention(queries, keys, linear(in, 16), 8, {.window = window});
    x = graph.add(x, linear(seen, 32));
    const Value up = linear(x, 64);
    const Value dense = linear(graph.activate(linear(x, 64), Activation::Silu, &up), 32);
    if (has_experts) {
      // The angles choose the experts, since a rounded logit might choose others.
      x = graph.add(x, graph.mixture(x, graph.dense(sines, 4), random_mixture(random, 4, 32, 32)));
    }
    x = graph.add(x, graph.scale_rows(dense, graph.dense(cosines, 1)), 0.5F);
  }
  return linear(x, 21);
}

FOR_EACH_PRECISION_AND_BACKEND(Programs);

TEST_P(Programs, AnInputMayBeTheOutputInAnyTypeAndStrides) {
  std::size_t turn = 0;
  for (const DType type : all_types) {
    for (const Order order : input_orders) {
      const Array x = gaussian_array(random, 3, 19, type, order);
      ProgramBuilder builder;
      const Node node = builder.input(19);
      if (turn % 2 == 0) builder.activate(builder.add(node, node), Activation::Relu);
      Array y(3, 19, all_types[turn % 3], output_orders[turn / 3 % output_orders.size()]);
      builder.finish(node).run(std::array{x.input()}, std::array{Sequence{3}}, y.output(), options);
      const auto value = [&](auto row, auto column) { return x.get(row, column); };
      EXPECT_TRUE(y == make_array(3, 19, value, y.type(), y.order())) << turn;
      ++turn;
    }
  }
}

// Nodes of one width take over each other's buffers. Any of them may be used twice by one operator,
// long after it was made, or never, and any may be the output.
TEST_P(Programs, RandomGraphs) {
  const Weight weight = gaussian_weight(random, Format("f32"), 12, 12).scaled(5);
  for (int trial = 0; trial < 40; ++trial) {
    Graph graph({4, 1, 3});
    std::vector values{graph.input(12)};
    const auto any = [&]() -> const Value& { return values[random.below(std::ssize(values))]; };
    const auto next = [&] {
      const Value& a = random.below(2) == 0 ? values.back() : any();
      const Value& b = any();
      switch (random.below(7)) {
        case 0:
          return graph.input(12);
        case 1:
          return graph.add(a, b, 0.5F);
        case 2:
          return graph.activate(a, Activation::Sigmoid, &b);
        case 3:
          return graph.norm(a, 12);
        case 4:
          return graph.linear(b, weight, true);
        case 5:
          return graph.dense(a, 12);
        default:
          return graph.attention(a, b, any(), 6);
      }
    };
    while (values.size() < 12) values.push_back(next());
    const Value y = trial % 4 == 0 ? any() : graph.add(values.back(), any());
    const Counts outputs{random.below(5), random.below(2), random.below(4)};
    EXPECT_TRUE(is_near(run(graph, graph.finish(y), 12, outputs), last_rows(graph, y, outputs),
                        product_tolerance))
        << trial;
  }
}

TEST_P(Programs, RaggedSequencesGiveTheirLastRows) {
  Bytes padded(35, 1);
  std::fill_n(padded.begin(), 3, 0);
  Graph graph({5, 0, 35, 1}, {{}, {}, padded});
  const Value y = add_decoder(graph);
  const Program program = graph.finish(y);
  for (const Counts& outputs : {graph.lengths(), {1, 0, 1, 1}, {0, 0, 34, 0}, {0, 0, 0, 0}}) {
    EXPECT_TRUE(
        is_near(run(graph, program, 21, outputs), last_rows(graph, y, outputs), product_tolerance))
        << outputs[2];
  }
}

// It runs in three pieces of 350 rows. The second has no outputs in the last case.
TEST_P(Programs, ALongInputRunsInPieces) {
  Bytes padded(700, 1);
  std::fill_n(padded.begin() + 345, 3, 0);
  Graph graph({2, 700, 348}, {{}, padded});
  const Value x = graph.input(8);
  const Value first = graph.add(x, graph.attention(x, x, graph.input(8), 8, {.window = 9}));
  const Value y = graph.add(graph.attention(first, x, first, 8, {.window = 5}), x);
  const Program program = graph.finish(y);
  for (const Counts& outputs : {graph.lengths(), {0, 355, 1}, {1, 1, 1}}) {
    const Array results = run(graph, program, 8, outputs, 3);
    EXPECT_TRUE(is_near(results, last_rows(graph, y, outputs), 2 * attention_tolerance))
        << outputs[1];
  }
}

/// Its input and one wide node live across both attentions, and others die between them.
Value add_encoder(Graph& graph) {
  const Value x = graph.input(8);
  const Value wide = graph.scale_columns(graph.dense(x, 24));
  Value y = x;
  for (const int head_size : {4, 8}) {
    const Value in = graph.norm(y, 8);
    const Value seen = graph.attention(graph.dense(in, 8), graph.dense(in, 8), in, head_size,
                                       {.is_causal = false});
    y = graph.add(y, graph.dense(graph.activate(graph.dense(seen, 24), Activation::Gelu), 8));
  }
  return graph.add(graph.add(y, x), graph.dense(wide, 8));
}

TEST_P(Programs, AnEncoderTakesWholeSequencesOfAnyLengths) {
  // One region, one piece, pieces side by side, and a piece of two windows.
  for (const Counts& lengths :
       {Counts{3, 0, 5}, Counts{40, 1}, Counts{90, 0, 200, 130, 7, 99, 0}, Counts{9, 515, 30}}) {
    std::vector<Bytes> masks{Bytes(lengths[0], 1)};
    masks[0][1] = 0;
    Graph graph(lengths, masks);
    const Value y = add_encoder(graph);
    const Program program = graph.finish(y);
    const Array all = run(graph, program, 8, lengths);
    EXPECT_TRUE(is_near(all, y.rows, 3 * attention_tolerance)) << lengths[0];
    EXPECT_EQ(run(graph, program, 8, lengths, 1).values(), all.values()) << lengths[0];
    Counts outputs = lengths;
    for (std::int64_t& it : outputs) it = it * 2 / 3;
    EXPECT_TRUE(is_near(run(graph, program, 8, outputs, 3), last_rows(graph, y, outputs),
                        3 * attention_tolerance))
        << lengths[0];
  }
}

TEST_P(Programs, APollThatThrowsStopsAnEncoder) {
  Graph graph({200, 200, 200, 200});
  const Program program = graph.finish(add_encoder(graph));
  options.poll = [] { throw std::range_error("stop"); };
  EXPECT_THROW(static_cast<void>(run(graph, program, 8, graph.lengths(), 1)), std::range_error);
}

TEST_P(Programs, SequencesShareTheCacheThatAnotherProgramHasFilled) {
  const Array source = gaussian_array(random, 600, 16);
  ProgramBuilder builder;
  const Node x = builder.input(16);
  builder.append(x, builder.add(x, x), 8);
  const Program filling = builder.finish(x);
  const Memory memory(filling.new_caches(precision, backend));
  filling.run(std::array{source.input()}, std::array{Sequence{600, memory.pointers, 0}},
              {nullptr, 0, 16}, options);

  const Program reading = builder.finish(builder.cross_attention(builder.input(32), 2, 8));
  const Array queries = gaussian_array(random, 7, 32);
  Bytes mask(600, 1);
  std::fill_n(mask.begin(), 300, 0);
  Array y(5, 32);
  reading.run(
      std::array{queries.input()},
      std::array{Sequence{4, memory.pointers, 2}, Sequence{3, memory.pointers, 3, {}, mask}},
      y.output(), options);
  Rows values = to_rows(source);
  for (auto& row : values) std::ranges::transform(row, row, row.begin(), std::plus());
  const auto expected = [&](int begin, int end, const Bytes& seen) {
    return reference_attention(to_rows(copy_of_rows(queries, begin, end)), to_rows(source), values,
                               8, {.is_causal = false}, seen);
  };
  EXPECT_TRUE(is_near(copy_of_rows(y, 0, 2), expected(2, 4, {}), attention_tolerance));
  EXPECT_TRUE(is_near(copy_of_rows(y, 2, 5), expected(4, 7, mask), attention_tolerance));
  EXPECT_EQ(memory.caches[0].tokens(), 600);
}

TEST_P(Programs, FewRowsGetTheBitsThatEachGetsAlone) {
  Graph graph({9, 1, 6});
  const Program program = graph.finish(add_decoder(graph));
  const Array all = run(graph, program, 21, graph.lengths());
  std::int64_t row = 0;
  for (const std::int64_t length : graph.lengths()) {
    const Memory memory(program.new_caches(precision, backend));
    for (const std::int64_t end = row + length; row < end; ++row) {
      EXPECT_TRUE(go_on(graph, program, 21, memory, row, row + 1) ==
                  copy_of_rows(all, row, row + 1))
          << row;
    }
  }
}

TEST_P(Programs, BitsDoNotDependOnThreads) {
  for (const std::int64_t rows : {16, 90}) {
    Graph graph({rows - 3, 3});
    const Program program = graph.finish(add_decoder(graph));
    const Array expected = run(graph, program, 21, graph.lengths(), 1);
    // Copies of a program may run at once, too.
    std::thread other([&, copy = program] {
      EXPECT_TRUE(run(graph, copy, 21, graph.lengths(), 2) == expected) << rows;
    });
    EXPECT_TRUE(run(graph, program, 21, graph.lengths(), 5) == expected) << rows;
    other.join();
  }
}

TEST_P(Programs, ASequenceGoesOnFromItsCaches) {
  Graph graph({70});
  const Value y = add_decoder(graph, 20);
  const Program program = graph.finish(y);
  Memory memory(program.new_caches(precision, backend));
  for (const auto& [begin, end] : {std::pair{0, 31}, {31, 33}, {33, 52}, {52, 53}, {53, 70}}) {
    EXPECT_TRUE(is_near(go_on(graph, program, 21, memory, begin, end),
                        {y.rows.begin() + begin, y.rows.begin() + end}, product_tolerance))
        << begin;
    for (KvCache& cache : memory.caches) cache.forget_before(end - 19);
  }
}

TEST_P(Programs, APollThatThrowsLeavesTheCachesAsTheyWere) {
  Graph graph({530});
  const Value x = graph.input(4);
  const Value first = graph.attention(x, x, x, 4, {.window = 8});
  const Program program = graph.finish(graph.attention(first, x, first, 4, {.window = 8}));
  Memory memory(program.new_caches(precision, backend));
  static_cast<void>(go_on(graph, program, 4, memory, 0, 5));

  int polls = 0;
  int last_poll = 0;
  options.poll = [&, caller = std::this_thread::get_id()] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    if (++polls == last_poll) throw std::domain_error("stop");
  };
  const Array expected = go_on(graph, program, 4, Memory(memory.caches), 5, 530);
  ASSERT_GE(polls, 4);
  for (const int stop : {1, 2, polls}) {
    polls = 0;
    last_poll = stop;
    EXPECT_THROW(static_cast<void>(go_on(graph, program, 4, memory, 5, 530)), std::domain_error);
    for (const KvCache& cache : memory.caches) EXPECT_EQ(cache.tokens(), 5) << stop;
  }
  last_poll = 0;
  EXPECT_TRUE(go_on(graph, program, 4, memory, 5, 530) == expected);
}

TEST(ProgramBuilder, DenseParametersAreReadAtEveryRun) {
  float weight = 2;
  ProgramBuilder builder;
  const Program program = builder.finish(builder.linear(builder.input(1), {&weight, 1, 1}));
  for (const float value : {3.0F, 4.0F}) {
    weight = value;
    float y = 0;
    program.run(std::array{ConstMatrix{&value, 1, 1}}, std::array{Sequence{1}}, {&y, 1, 1});
    EXPECT_EQ(y, value * value);
  }
}

TEST(ProgramBuilder, ErrorsNameTheCause) {
  Random random;
  const Weight weight = gaussian_weight(random, Format("q8_0"), 4, 32);
  const Mixture mixture = random_mixture(random, 4, 32, 8);
  const ConstVector three{nullptr, 3};
  ProgramBuilder it;
  const Node x = it.input(32);
  const Node four = it.input(4);

  EXPECT_THAT(ERROR_OF(it.input(0)), HasSubstr("must have 1 to 1073741824 values, not 0"));
  EXPECT_THAT(ERROR_OF(it.input(max_dimension + 1)), HasSubstr("not 1073741825"));
  for (const Node foreign : {Node{-1, 32}, Node{2, 32}, Node{1, 32}}) {
    EXPECT_THAT(ERROR_OF(it.add(x, foreign)), HasSubstr("does not come from this builder"));
    EXPECT_THAT(ERROR_OF(it.linear(foreign, weight)), HasSubstr("does not come from"));
    EXPECT_THAT(ERROR_OF(it.finish(foreign)), HasSubstr("does not come from"));
  }

  EXPECT_THAT(ERROR_OF(it.linear(four, weight)), HasSubstr("4 x 32 weight cannot take rows of 4"));
  EXPECT_THAT(ERROR_OF(it.linear(x, {nullptr, 5, 6})), HasSubstr("5 x 6 weight cannot take"));
  EXPECT_THAT(ERROR_OF(it.linear(x, weight, three)),
              HasSubstr("the bias has 3 values, but the weight has 4 rows"));
  EXPECT_THAT(ERROR_OF(it.linear(x, weight.stacked(2))), HasSubstr("not a stack"));
  EXPECT_THAT(ERROR_OF(it.linear(x, weight.slice_rows(1, 1))), HasSubstr("values, not 0"));

  EXPECT_THAT(ERROR_OF(it.mixture(x, x, mixture)),
              HasSubstr("32 logits need stacks of as many experts, not of 4 and 4"));
  EXPECT_THAT(ERROR_OF(it.mixture(four, four, mixture)),
              HasSubstr("experts of 64 x 32 and 8 x 32 are no gated MLP for rows of 4"));
  EXPECT_THAT(ERROR_OF(it.mixture(x, four, {mixture.down, mixture.down})), HasSubstr("no gated"));
  for (const int chosen : {0, 5}) {
    EXPECT_THAT(ERROR_OF(it.mixture(x, four, {mixture.gate_up, mixture.down, chosen})),
                HasSubstr("cannot choose " + std::to_string(chosen) + " of 4 experts"));
  }

  EXPECT_THAT(ERROR_OF(it.norm(x, {three})),
              HasSubstr("norm: rows of 32 values do not divide into runs of 3"));
  EXPECT_THAT(ERROR_OF(it.norm(x, {})), HasSubstr("runs of 0"));
  EXPECT_THAT(ERROR_OF(it.norm(x, {.weight = {nullptr, 8}, .bias = three})),
              HasSubstr("the bias has 3 values, and the weight 8"));
  EXPECT_THAT(ERROR_OF(it.activate(x, Activation::Silu, four)),
              HasSubstr("activate: it needs rows of 32 values here, not of 4"));
  EXPECT_THAT(ERROR_OF(it.add(x, four)), HasSubstr("add: it needs rows of 32"));
  EXPECT_THAT(ERROR_OF(it.scale_rows(x, four)), HasSubstr("scale_rows: it needs rows of 1 "));
  EXPECT_THAT(ERROR_OF(it.rotary(x, 9, four, four)), HasSubstr("rotary: rows of 32 values do not"));
  EXPECT_THAT(ERROR_OF(it.rotary(x, 8, four, x)), HasSubstr("rotary: it needs rows of 4"));
  EXPECT_THAT(ERROR_OF(it.rotary(x, 4, four, four)), HasSubstr("head of 4 values has no 4 pairs"));
  EXPECT_THAT(ERROR_OF(it.attention(x, four, four, 8)), HasSubstr("attention: rows of 4 values"));
  EXPECT_THAT(ERROR_OF(it.attention(x, x, four, 4)), HasSubstr("attention: it needs rows of 32"));
  EXPECT_THAT(ERROR_OF(it.attention(four, x, x, 4)), HasSubstr("evenly among 8 heads of 4"));
  EXPECT_THAT(ERROR_OF(it.attention(x, x, x, 4, {.sinks = three})), HasSubstr("as many sinks"));

  // What was refused has left nothing behind.
  const Program program = it.finish(four);
  EXPECT_TRUE(program.new_caches().empty());
  const Array wide = gaussian_array(random, 1, 32);
  const Array narrow = gaussian_array(random, 1, 4);
  Array y(1, 4);
  program.run(std::array{wide.input(), narrow.input()}, std::array{Sequence{1}}, y.output());
  EXPECT_TRUE(y == narrow);
  EXPECT_THAT(ERROR_OF(it.finish(x)), HasSubstr("does not come from this builder"));
}

TEST(ProgramRun, ErrorsNameTheCause) {
  Graph graph({3});
  const Value x = graph.input(8);
  const Program program = graph.finish(graph.attention(graph.attention(x, x, x, 4), x, x, 8));
  const std::vector<ConstMatrix> inputs = graph.inputs(0, 3);
  Memory memory(program.new_caches());
  const std::vector<KvCache*>& caches = memory.pointers;
  Array y(3, 8);
  const auto error = [&](std::vector<Sequence> sequences) {
    return ERROR_OF(program.run(inputs, sequences, y.output()));
  };
  EXPECT_EQ(ERROR_OF(program.run(graph.inputs(0, 0), {}, {nullptr, 0, 8})), "(no error)");
  EXPECT_EQ(error({{3, caches}}), "(no error)");

  EXPECT_THAT(error({{3, caches, 4}}), HasSubstr("a sequence of 3 tokens cannot have 4 outputs"));
  EXPECT_THAT(error({{3, caches, -1}}), HasSubstr("cannot have -1 outputs"));
  EXPECT_THAT(error({{-1, caches}}), HasSubstr("a sequence of -1 tokens"));
  EXPECT_THAT(error({{3}}), HasSubstr("each sequence needs 2 caches, not 0"));
  EXPECT_THAT(error({{3, std::array{caches[1], caches[0]}}}),
              HasSubstr("cache 0 must have 2 heads of 4, not 1 of 8"));
  EXPECT_THAT(error({{3, std::array<KvCache*, 2>{caches[0]}}}), HasSubstr("cache 1 is null"));
  EXPECT_THAT(error({{3, caches, 3, Bytes(3, 1)}}),
              HasSubstr("the mask has 3 tokens, but 3 are cached and 3 are new"));
  EXPECT_THAT(error({{2, caches}, {1, caches}}), HasSubstr("can serve only one sequence"));
  EXPECT_THAT(ERROR_OF(program.run({}, {}, y.output())), HasSubstr("takes 1 inputs, not 0"));
  EXPECT_THAT(error({{2, caches}}), HasSubstr("input 0 must be 2 x 8, not 3 x 8"));
  EXPECT_THAT(error({{3, caches, 1}}), HasSubstr("the output must be 1 x 8, not 3 x 8"));

  // These two show only once the run has appended to some caches.
  const Memory exact(program.new_caches(Precision::Exact));
  EXPECT_THAT(error({{2, caches}, {1, exact.pointers}}), HasSubstr("the same heads and precision"));
  caches[1]->forget_before(2);
  EXPECT_THAT(error({{3, caches}}), HasSubstr("has forgotten the tokens before 2"));
  for (const KvCache* cache : caches) EXPECT_EQ(cache->tokens(), 3);
  for (const KvCache& cache : exact.caches) EXPECT_EQ(cache.tokens(), 0);
}

TEST(Argmax, GivesTheFirstLargestOrTheFirstNan) {
  Random random;
  for (const std::int64_t columns : {1, 13, 1024, 3001}) {
    for (const DType type : all_types) {
      // Few different values, so that the largest comes several times.
      const auto value = [&](auto row, auto column) {
        if (row == 0) return -std::numeric_limits<float>::infinity();
        if (row == 1 && column % 1500 == 7) return nan;
        return std::round(random.gaussian()) - 9;
      };
      const Array logits = make_array(5, columns, value, type, Order::Padded);
      Counts expected(logits.rows());
      for (std::int64_t row = 0; row < logits.rows(); ++row) {
        for (std::int64_t column = 0; column < columns; ++column) {
          const float best = logits.get(row, expected[row]);
          if (!std::isnan(best) && !(logits.get(row, column) <= best)) expected[row] = column;
        }
      }
      for (const Backend& backend : backends())
        EXPECT_EQ(argmax(logits.input(), backend), expected);
    }
  }
  EXPECT_THAT(ERROR_OF(argmax({nullptr, 2, 0})), HasSubstr("2 x 0 matrix has no largest"));
}

}  // namespace
}  // namespace packmul::test
