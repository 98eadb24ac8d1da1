#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "support/operators.hpp"

namespace packmul::test {

/// A node, and what it must hold.
struct Value {
  Node node;
  Rows rows;
};

/// Builds a program, and beside it computes each node by its definition. It owns the inputs and the
/// dense parameters.
class Graph {
 public:
  /// The inputs' rows are whole sequences of these lengths. Their masks are empty or complete.
  explicit Graph(std::vector<std::int64_t> lengths, std::vector<Bytes> masks = {});

  [[nodiscard]] std::int64_t rows() const;
  [[nodiscard]] const std::vector<std::int64_t>& lengths() const { return lengths_; }
  [[nodiscard]] const Bytes& mask(std::size_t sequence) const { return masks_[sequence]; }
  /// That range of each input's rows.
  [[nodiscard]] std::vector<ConstMatrix> inputs(std::int64_t begin, std::int64_t end) const;

  Value input(Array values);
  Value input(std::int64_t width);

  /// A bias is random, and so are the weights of `dense` and `norm`.
  Value linear(const Value& x, const Weight& weight, bool has_bias = false);
  Value dense(const Value& x, std::int64_t outputs, bool has_bias = false);
  Value mixture(const Value& x, const Value& logits, const Mixture& mixture);
  Value norm(const Value& x, std::int64_t size, Norm settings = {}, bool has_bias = false);
  Value activate(const Value& x, Activation activation, const Value* factor = nullptr);
  Value add(const Value& a, const Value& b, float scale = 1);
  Value scale_rows(const Value& x, const Value& factor);
  Value scale_columns(const Value& x);
  Value concatenate(const Value& a, const Value& b);
  Value rotary(const Value& x, int head_size, const Value& cosines, const Value& sines,
               RotaryPairs pairs = RotaryPairs::Halves);
  Value attention(const Value& queries, const Value& keys, const Value& values, int head_size,
                  AttentionOptions options = {}, bool has_sinks = false);

  Program finish(const Value& output) { return builder_.finish(output.node); }

  /// Of the dense parameters that are made from now on.
  DType type = DType::Float32;
  Order order = Order::Contiguous;

 private:
  const Array& parameter(std::int64_t rows, std::int64_t columns, float size = 1);
  std::optional<ConstVector> add_bias(bool has_bias, std::int64_t size, Rows& rows);

  std::vector<std::int64_t> lengths_;
  std::vector<Bytes> masks_;
  Random random_{2};
  ProgramBuilder builder_;
  std::deque<Array> inputs_;
  std::deque<Array> parameters_;
};

}  // namespace packmul::test
