// The harm of rounding depends on how much of the result cancels, which only the result tells.

#include "linear/check.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

// The error contract allows 2% for a call and 4% for a row. As ratios of a result's energy to that
// of its error, they allow for the error being in the result, and for 16-bit outputs.
constexpr double least_call_snr = 1 / squared(0.0194);
constexpr double least_row_snr = 1 / squared(0.038);

/// The energy that a row has beyond what a ratio asks of it. It is negative for NaN too.
double surplus_of(const RowOutcome& row, double snr) {
  if (row.noise == 0) return 0;
  const double surplus = row.energy - snr * row.noise;
  return std::isfinite(surplus) ? surplus : -1;
}

/// Many rows share the call's bound, so that the better ones make up for the worse.
std::vector<std::int64_t> over_shared_bound(std::span<const RowOutcome> rows) {
  std::vector<std::int64_t> over;
  std::vector<std::pair<double, std::int64_t>> poor;  // with their signal-to-noise ratio
  double left = 0;
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (surplus_of(rows[i], least_row_snr) < 0) {
      over.push_back(i);
      continue;
    }
    const double surplus = surplus_of(rows[i], least_call_snr);
    left += surplus;
    if (surplus < 0) poor.emplace_back(rows[i].energy / rows[i].noise, i);
  }
  if (left >= 0) return over;
  std::ranges::sort(poor);
  for (auto worst = poor.begin(); worst != poor.end() && left < 0; ++worst) {
    left -= surplus_of(rows[worst->second], least_call_snr);
    over.push_back(worst->second);
  }
  std::ranges::sort(over);
  return over;
}

}  // namespace

std::vector<std::int64_t> rows_over_bound(RowSet rows, std::span<const RowOutcome> outcomes) {
  std::vector<std::int64_t> over;
  if (rows.count > batch_invariant_rows) {
    over = over_shared_bound(outcomes);
  } else {
    // Each of few rows is judged as if it were the whole call.
    for (std::int64_t i = 0; i < rows.count; ++i) {
      if (surplus_of(outcomes[i], least_call_snr) < 0) over.push_back(i);
    }
  }
  for (std::int64_t& row : over) row = rows[row];
  return over;
}

}  // namespace packmul
