#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "linear/call.hpp"
#include "linear/noise.hpp"

namespace packmul {

/// Compares the squared error of each of some rows with its result. Returns, in rising order, the
/// rows that must be computed again for the others to keep the error contract.
std::vector<std::int64_t> rows_over_bound(RowSet rows, std::span<const RowOutcome> outcomes);

}  // namespace packmul
