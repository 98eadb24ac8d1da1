#pragma once

// The settings of the operators that a `ProgramBuilder` offers, and the choice of a token.

#include <cstdint>
#include <optional>
#include <vector>

#include "packmul/backend.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

enum class Activation : std::uint8_t { Silu, Gelu, GeluTanh, Relu, Sigmoid };

/// RMSNorm, or with `centers` LayerNorm. A row may hold several runs of the weight's size, such as
/// heads, and each is then normalized by itself.
struct Norm {
  ConstVector weight;
  float epsilon = 1e-5F;
  /// Is added to the weight.
  float offset = 0;
  bool centers = false;
  std::optional<ConstVector> bias = std::nullopt;
};

/// Which two values of a head a rotary embedding turns together.
enum class RotaryPairs : std::uint8_t {
  Halves,      // as in transformers
  Neighbours,  // as in a GGUF of Llama
};

/// A mixture of gated MLPs. A row goes to the `chosen` experts with the largest logits, and their
/// results are weighted by the softmax of the logits.
struct Mixture {
  /// Stacks. An expert's rows in the first are those of its gate, then those of its up projection.
  Weight gate_up;
  Weight down;
  int chosen = 1;
  /// Takes the softmax over the chosen logits alone.
  bool renormalizes = true;
  Activation activation = Activation::Silu;
};

/// For each row, the first column with the largest value, or with NaN if it has one.
std::vector<std::int64_t> argmax(ConstMatrix logits, Backend backend = Backend());

}  // namespace packmul
