#pragma once

// The quantizers of grouped formats.

#include "packmul/weight.hpp"
#include "quantize/importance.hpp"

namespace packmul {

Weight quantize_grouped(const ConstMatrix& values, Format format, const Importance& importance,
                        const Executor& executor);

/// These two serve the members of Weight, which check their arguments.
void grouped_grids(const Weight& weight, const Matrix& steps, const Matrix& origins,
                   const Executor& executor);
Weight round_to_groups(const Weight& weight, const ConstMatrix& values, const Executor& executor);

}  // namespace packmul
