#pragma once

#include <vector>

#include "kernels/interface.hpp"
#include "packmul/executor.hpp"

namespace packmul {

/// The rows of `x * delta^T` in float32, for a dense matrix that is read where it lies. It rounds
/// neither factor, and each of up to `batch_invariant_rows` rows gets the bits that it gets alone.
std::vector<float> multiply_delta(const ConstMatrix& x, const ConstMatrix& delta,
                                  const BackendKernels& kernels, const Executor& executor);

}  // namespace packmul
