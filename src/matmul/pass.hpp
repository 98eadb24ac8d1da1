#pragma once

#include "matmul/call.hpp"
#include "matmul/noise.hpp"
#include "matmul/prepare.hpp"

namespace packmul {

/// Computes the given rows of y. With `noise`, it notes there what its rounding has added to each,
/// or that it has left a row undone. `Arithmetic::Int8` needs one.
///
/// If all rows are `ready` in that arithmetic, `noise` has what preparing them noted.
void run_pass(const Call& call, Arithmetic arithmetic, RowSet rows, RoundingNoise* noise = nullptr,
              const PreparedRows* ready = nullptr);

}  // namespace packmul
