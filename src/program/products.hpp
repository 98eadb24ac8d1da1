#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "program/frame.hpp"

namespace packmul {

/// `activation(x)`, times the factor if there is one.
struct Gate {
  Activation activation;
  Node x;
  std::optional<Node> factor;

  void compute(const Frame& frame, std::int64_t row, float* y) const {
    frame.operators.activate(activation, frame.at(x, row),
                             factor ? frame.at(*factor, row) : nullptr, y, x.width);
  }
};

/// The packed weights that take one node.
struct Products {
  void run(Frame& frame, const Executor& executor) const;

  Node x;
  std::size_t operator_index = 0;
  std::vector<Weight> weights;
  std::vector<std::optional<ConstVector>> biases;
  std::vector<Node> outputs;
  /// For a lone weight: x is never stored, but computed by this as each row is prepared.
  std::optional<Gate> gate;
};

}  // namespace packmul
