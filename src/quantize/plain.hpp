#pragma once

// Quantizes whole weights in the formats of tiles/plain_blocks.hpp.

#include "packmul/weight.hpp"
#include "quantize/importance.hpp"

namespace packmul {

Weight quantize_plain(const ConstMatrix& values, Format format, const Importance& importance,
                      const Executor& executor);

void plain_grids(const Weight& weight, const Matrix& steps, const Matrix& origins,
                 const Executor& executor);
Weight round_to_plain_grids(const Weight& weight, const ConstMatrix& values,
                            const Executor& executor);

}  // namespace packmul
