#pragma once

#include <cstdint>
#include <optional>

#include "packmul/backend.hpp"
#include "packmul/executor.hpp"
#include "packmul/matrix.hpp"
#include "packmul/weight.hpp"

namespace packmul {

enum class Precision : std::uint8_t {
  Fast,   // activations in 8 bits, outliers in float: about 1% error
  Exact,  // as a dense product of the dequantized weight
};

struct LinearOptions {
  std::optional<ConstVector> bias = std::nullopt;
  Precision precision = Precision::Fast;
  Backend backend = Backend();
};

/// y = x * weight^T + bias. The three may differ in type and have any strides; y must not overlap
/// the others. Throws an Error if the sizes do not match.
void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options = {},
            const Executor& executor = Threads());

}  // namespace packmul
