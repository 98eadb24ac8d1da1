#pragma once

// What the tests of single operators and of whole programs share.

#include <array>
#include <numeric>

#include "support/graph.hpp"

namespace packmul::test {

using Counts = std::vector<std::int64_t>;

inline constexpr double float_tolerance = 1e-5;
inline constexpr std::array activations{
    Activation::Silu,    Activation::Gelu,      Activation::GeluTanh, Activation::Relu,
    Activation::Sigmoid, Activation::QuickGelu, Activation::Identity};

/// The caches of one sequence.
struct Memory {
  explicit Memory(std::vector<KvCache> given) : caches(std::move(given)) {
    for (KvCache& cache : caches) pointers.push_back(&cache);
  }
  Memory(Memory&&) = default;

  std::vector<KvCache> caches;
  std::vector<KvCache*> pointers;
};

inline Mixture random_mixture(Random& random, int experts, std::int64_t width,
                              std::int64_t outputs) {
  const Format format("q8_0");
  constexpr std::int64_t hidden = 32;
  return {gaussian_weight(random, format, experts * 2 * hidden, width).scaled(4).stacked(experts),
          gaussian_weight(random, format, experts * outputs, hidden).scaled(4).stacked(experts), 2};
}

class Programs : public OperatorTest {
 protected:
  /// All of the graph's sequences, from empty caches.
  [[nodiscard]] Array run(const Graph& graph, const Program& program, std::int64_t width,
                          const Counts& outputs, int threads = 2) const {
    std::vector<Memory> memories;
    std::vector<Sequence> sequences;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      const Memory& memory = memories.emplace_back(program.new_caches(precision, backend));
      sequences.push_back({graph.lengths()[i], memory.pointers, outputs[i], graph.mask(i)});
    }
    Array y(std::reduce(outputs.begin(), outputs.end()), width);
    program.run(graph.inputs(0, graph.rows()), sequences, y.output(), options, Threads(threads));
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      for (const KvCache& cache : memories[i].caches) EXPECT_EQ(cache.tokens(), graph.lengths()[i]);
    }
    return y;
  }

  /// Some rows of the inputs as the next tokens of one sequence.
  [[nodiscard]] Array go_on(const Graph& graph, const Program& program, std::int64_t width,
                            const Memory& memory, std::int64_t begin, std::int64_t end) const {
    Array y(end - begin, width);
    program.run(graph.inputs(begin, end), std::array{Sequence{end - begin, memory.pointers}},
                y.output(), options, Threads(2));
    return y;
  }

  static Rows last_rows(const Graph& graph, const Value& y, const Counts& outputs) {
    Rows rows;
    auto end = y.rows.begin();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      end += graph.lengths()[i];
      rows.insert(rows.end(), end - outputs[i], end);
    }
    return rows;
  }

  testing::AssertionResult is_right(Graph& graph, const Value& y,
                                    double tolerance = float_tolerance) const {
    return is_near(run(graph, graph.finish(y), y.node.width, graph.lengths()), y.rows, tolerance);
  }

  RunOptions options{.precision = precision, .backend = backend};
  /// In `Fast`, what the contract allows one row of a product.
  const double product_tolerance = is_exact ? 2e-5 : 0.04;
};

}  // namespace packmul::test
