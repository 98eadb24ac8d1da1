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

/// Adapters: a product takes the weight for `weight + up * diagonal(gains) * down`, without forming
/// that. The weight's scale does not apply to them. float32 with adjacent columns is quickest.
struct LowRank {
  ConstMatrix down;  // rank x the weight's columns
  ConstMatrix up;    // the weight's rows x rank
  ConstVector gains;
};

struct LinearOptions {
  std::optional<ConstVector> bias = std::nullopt;
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  std::optional<LowRank> low_rank = std::nullopt;
  /// Divides each column of x before all else, the low-rank term included. Its values are positive
  /// normal numbers.
  std::optional<ConstVector> input_scale = std::nullopt;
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
