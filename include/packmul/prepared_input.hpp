#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include "packmul/linear.hpp"

namespace packmul {

/// Where a product goes, and what is added to it as it is stored, as in `LinearOptions`.
struct Epilogue {
  Matrix y;
  std::optional<ConstVector> bias = std::nullopt;
  std::optional<ConstMatrix> residual = std::nullopt;
};

/// `linear` in its stages, for weights that take the same input: Q, K and V, or gate and up. Each
/// result has the bits that `linear` gives, but the input is converted or rounded only once for all
/// weights that want it in the same form.
///
/// Make one for a layer, and use it for input after input: it keeps its memory. That grows with the
/// rows, so hand it a long input in pieces.
class PreparedInput {
 public:
  /// The weights must have the same number of columns. They are needed this early because `Fast`
  /// predicts each one's error while it rounds a row.
  explicit PreparedInput(std::span<const Weight> weights, Precision precision = Precision::Fast,
                         Backend backend = Backend());
  PreparedInput(PreparedInput&& other) noexcept;
  PreparedInput& operator=(PreparedInput&& other) noexcept;
  ~PreparedInput();

  /// Turns to other weights, and keeps its memory.
  void set_weights(std::span<const Weight> weights);

  /// x must stay as it is until the last `multiply`, since rows that fail the check read it again.
  void prepare(ConstMatrix x, const Executor& executor = Threads());

  /// The product with the weight of that index. Several threads may call this at once.
  void multiply(std::size_t index, const Epilogue& epilogue,
                const Executor& executor = Threads()) const;
  /// Those with all weights, in their order, in one parallel region.
  void multiply(std::span<const Epilogue> epilogues, const Executor& executor = Threads()) const;

  /// In how many forms the present input is prepared, or will be by `multiply`: 1 if all share one.
  [[nodiscard]] int forms() const noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace packmul
