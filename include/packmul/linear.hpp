#pragma once

#include <cstdint>
#include <optional>

#include "packmul/backend.hpp"
#include "packmul/executor.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

enum class Precision : std::uint8_t {
  Fast,   // in 8 bits where that serves: about 1% error, at most 2% for a call and 4% for a row
  Exact,  // as a dense product of the dequantized weight
};

struct LinearOptions {
  std::optional<ConstVector> bias = std::nullopt;
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  /// This and the input scale serve one call with a weight that has no `Additions`.
  std::optional<LowRank> low_rank = std::nullopt;
  /// Divides each column of x before all else, the low-rank term included. Its values are positive
  /// normal numbers.
  std::optional<ConstVector> input_scale = std::nullopt;
  /// Of y's size. It is added as the bias is, and the error contract holds with and without it.
  std::optional<ConstMatrix> residual = std::nullopt;
};

/// y = x * weight^T + bias. The three may differ in type and have any strides; y must not overlap
/// the others. Throws an Error if the sizes do not match.
void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options = {},
            const Executor& executor = Threads());

/// y = x * weight + bias, which carries gradients back through `linear`. A row of x has a value for
/// each row of the weight; a row of y, and the bias, for each column. Otherwise as `linear`.
void transposed_linear(ConstMatrix x, const Weight& weight, Matrix y,
                       const LinearOptions& options = {}, const Executor& executor = Threads());

}  // namespace packmul
