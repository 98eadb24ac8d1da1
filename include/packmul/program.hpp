#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "packmul/attention.hpp"
#include "packmul/linear.hpp"
#include "packmul/operators.hpp"

namespace packmul {

/// The result of an operator: a row of `width` float32 for each token.
struct Node {
  int index = -1;
  std::int64_t width = 0;
};

/// Consecutive rows of a program's inputs that continue one text.
struct Sequence {
  std::int64_t tokens = 0;
  /// One for each causal attention, `append` and `cross_attention`, in the order in which they were
  /// added. Sequences may share those that are only read.
  std::span<KvCache* const> caches = {};
  /// Only so many of the last tokens get a row of the output. The default is all.
  std::optional<std::int64_t> outputs = std::nullopt;
  /// Nothing, or a byte for each cached and each new token that is 0 for padding.
  std::span<const std::uint8_t> mask = {};
  /// The same for the tokens that `cross_attention` reads.
  std::span<const std::uint8_t> cross_mask = {};
};

struct RunOptions {
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  /// The calling thread calls this between the operators of a long input. It may throw to stop,
  /// but it must not run a program.
  std::function<void()> poll = nullptr;
};

struct Plan;

/// A list of operators that runs in one call. Copies share it, and any threads may run it at once.
class Program {
 public:
  /// The caches of one sequence, all empty.
  [[nodiscard]] std::vector<KvCache> new_caches(Precision precision = Precision::Fast,
                                                Backend backend = Backend()) const;

  /// Each input has the rows of one sequence after another, and so has the output. If it throws,
  /// the caches keep their length. Up to 16 rows in all, each gets the bits that it gets alone.
  void run(std::span<const ConstMatrix> inputs, std::span<const Sequence> sequences, Matrix output,
           const RunOptions& options = {}, const Executor& executor = Threads()) const;

 private:
  friend class ProgramBuilder;
  explicit Program(std::shared_ptr<const Plan> plan) : plan_(std::move(plan)) {}

  std::shared_ptr<const Plan> plan_;
};

/// Each call adds an operator, or throws an Error if the sizes do not match. Dense vectors and
/// matrices are read where they lie at every run, so they must outlive the program.
class ProgramBuilder {
 public:
  ProgramBuilder();
  ProgramBuilder(ProgramBuilder&& other) noexcept;
  ProgramBuilder& operator=(ProgramBuilder&& other) noexcept;
  ~ProgramBuilder();

  Node input(std::int64_t width);

  /// Packed weights that take the same node share its prepared form.
  Node linear(Node x, const Weight& weight, std::optional<ConstVector> bias = std::nullopt);
  Node linear(Node x, ConstMatrix weight, std::optional<ConstVector> bias = std::nullopt);
  Node mixture(Node x, Node logits, const Mixture& mixture);

  Node norm(Node x, const Norm& norm);
  /// With `factor` it is a gate: `activation(x) * factor`.
  Node activate(Node x, Activation activation, std::optional<Node> factor = std::nullopt);
  /// `a + b * scale`.
  Node add(Node a, Node b, float scale = 1);
  /// Each row of x times the one value in that row of `factor`.
  Node scale_rows(Node x, Node factor);
  /// Each row of x times the factors, value by value.
  Node scale_columns(Node x, ConstVector factors);
  /// Each row of a, followed by that of b.
  Node concatenate(Node a, Node b);
  /// Turns the first `cosines.width` pairs of each head.
  Node rotary(Node x, int head_size, Node cosines, Node sines,
              RotaryPairs pairs = RotaryPairs::Halves);
  /// Appends the keys and values to its cache, and attends to that. Unless it is causal, it needs
  /// no cache, and a token sees all of its sequence in this run.
  Node attention(Node queries, Node keys, Node values, int head_size,
                 const AttentionOptions& options = {});
  /// Only fills a cache, which another program's `cross_attention` can read.
  void append(Node keys, Node values, int head_size);
  /// Attends to all of a cache of so many heads, and leaves it as it is.
  Node cross_attention(Node queries, int heads, int head_size,
                       std::optional<float> scale = std::nullopt);

  /// The builder is empty afterwards.
  Program finish(Node output);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace packmul
