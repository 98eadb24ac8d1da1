#pragma once

#include "linear/call.hpp"
#include "linear/noise.hpp"

namespace packmul {

/// Computes the given rows of y. With `noise`, it notes there what its rounding has added to each,
/// or that it has left a row undone. `Arithmetic::Int8` needs one.
void run_pass(const Call& call, Arithmetic arithmetic, RowSet rows, RoundingNoise* noise = nullptr);

}  // namespace packmul
