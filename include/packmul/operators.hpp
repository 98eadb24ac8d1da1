#pragma once

// The settings of the operators that a `ProgramBuilder` offers, and the choice of a token.

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "packmul/backend.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

enum class Activation : std::uint8_t { Silu, Gelu, GeluTanh, Relu, Sigmoid, QuickGelu, Identity };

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

/// How `sample` picks one token. Biases come first, then the penalties, the temperature and the
/// filters, each in the order below. They mean what they mean in transformers and OpenAI's API.
struct Sampling {
  /// 0 takes the token that `argmax` would, and ignores the filters.
  float temperature = 1;
  /// 0 keeps all. Tokens that tie with the last are kept too.
  std::int64_t top_k = 0;
  /// Where it cuts through tokens that tie, it keeps the later ones.
  double top_p = 1;
  double min_p = 0;
  /// `top_p` and `min_p` leave at least so many tokens.
  std::int64_t min_kept = 1;

  /// A token's noise depends only on these two and its id. So two models with similar logits
  /// mostly draw the same token.
  std::uint64_t seed = 0;
  /// How many tokens the answer has so far.
  std::uint64_t position = 0;

  /// Tokens, and what to add to their logits.
  std::span<const std::pair<std::int64_t, float>> biases = {};
  /// The prompt and the answer so far. Only the penalties need it.
  std::span<const std::int64_t> text = {};
  float repetition_penalty = 1;
  /// These two count only the answer's tokens.
  float frequency_penalty = 0;
  float presence_penalty = 0;
};

/// Draws a column of each row, by that row's settings. Unless it is empty, `scores` gets the rows
/// whose softmax was drawn from, with -inf for what a filter dropped. Above a temperature of 0, a
/// row with NaN, +inf or only -inf is an error.
std::vector<std::int64_t> sample(ConstMatrix logits, std::span<const Sampling> rows,
                                 std::span<float> scores = {}, Backend backend = Backend());

}  // namespace packmul
