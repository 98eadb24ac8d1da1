#pragma once

#include "packmul/linear.hpp"
#include "packmul/operators.hpp"

namespace packmul {

/// Throws an Error unless rows of that width, and so many logits, suit the mixture.
void check_mixture(std::int64_t width, std::int64_t logits, const Mixture& mixture);

/// All three matrices are float32 with adjacent columns.
void run_mixture(const ConstMatrix& x, const ConstMatrix& logits, const Mixture& mixture,
                 const Matrix& y, const LinearOptions& options, const Executor& executor);

}  // namespace packmul
