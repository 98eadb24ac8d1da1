// The harm of rounding depends on how much of the result cancels, which only the result tells.

#include "matmul/check.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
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

/// The surplus that a row can be counted on for once it has run again in a finer arithmetic.
double surplus_to_come(const RowOutcome& row) {
  constexpr double share_beyond_bfloat16_noise = 0.75;
  const double least_norm = std::sqrt(row.energy) - std::sqrt(row.noise);
  const bool is_known = std::isfinite(least_norm) && least_norm > 0;
  return is_known ? share_beyond_bfloat16_noise * squared(least_norm) : 0;
}

/// Many rows share the call's bound, so that the better ones make up for the worse. The best are
/// those that run again, so few of them have to.
std::vector<std::int64_t> over_shared_bound(std::span<const RowOutcome> rows, double& surplus) {
  std::vector<std::int64_t> over;
  double to_come = 0;
  const auto keeps_own_bound = [&](std::int64_t i) {
    return surplus_of(rows[i], least_row_snr) >= 0;
  };
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (keeps_own_bound(i)) {
      surplus += surplus_of(rows[i], least_call_snr);
    } else {
      over.push_back(i);
      to_come += surplus_to_come(rows[i]);
    }
  }
  if (surplus + to_come >= 0) return over;

  std::vector<std::pair<double, std::int64_t>> gains;  // from running each of the others again
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    if (keeps_own_bound(i))
      gains.emplace_back(surplus_to_come(rows[i]) - surplus_of(rows[i], least_call_snr), i);
  }
  std::ranges::sort(gains, std::greater());
  for (auto best = gains.begin(); best != gains.end() && surplus + to_come < 0; ++best) {
    const std::int64_t i = best->second;
    surplus -= surplus_of(rows[i], least_call_snr);
    to_come += surplus_to_come(rows[i]);
    over.push_back(i);
  }
  std::ranges::sort(over);
  return over;
}

}  // namespace

std::vector<std::int64_t> rows_over_bound(RowSet rows, std::span<const RowOutcome> outcomes,
                                          double& surplus) {
  std::vector<std::int64_t> over;
  if (rows.count > batch_invariant_rows) {
    over = over_shared_bound(outcomes, surplus);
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
