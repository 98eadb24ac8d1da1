#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "matmul/call.hpp"
#include "matmul/noise.hpp"

namespace packmul {

/// Compares the squared error of each of some rows with its result. Returns, in rising order, the
/// rows that must be computed again for the call to keep the error contract.
/// `surplus` is the energy that the call's finished rows have beyond what its bound asks for. It
/// starts at 0. While it is negative, the rows that are left must make up for it.
std::vector<std::int64_t> rows_over_bound(RowSet rows, std::span<const RowOutcome> outcomes,
                                          double& surplus);

}  // namespace packmul
