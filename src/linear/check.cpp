// The harm of rounding depends on how much of the result cancels, which only the result tells.

#include "linear/check.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"

namespace packmul {
namespace {

// The error contract allows 2% for a call and 4% for a row. As ratios of a result's energy to that
// of its error, they allow for the error being in the result, and for 16-bit outputs.
constexpr double least_call_snr = 1 / squared(0.0194);
constexpr double least_row_snr = 1 / squared(0.038);
constexpr double any_snr = std::numeric_limits<double>::infinity();

/// Other threads have written much of a row, and no hardware foresees the jump to it.
void prefetch_start(const Call& call, std::int64_t row) {
  const Matrix& y = call.y;
  const std::int64_t count = std::min<std::int64_t>(y.columns, span_columns);
  const auto* start = static_cast<const std::uint8_t*>(address_of(y, row, 0));
  for (std::int64_t byte = 0; y.column_stride == 1 && byte < count * size_of(y.type);
       byte += line_bytes)
    __builtin_prefetch(start + byte);
}

/// The signal-to-noise ratio of a row of y, with or without the bias, whichever is less: a bias can
/// cancel a product, or hide its error. It reads the row only until it has found `enough`.
double snr_of(const Call& call, std::int64_t row, double noise, double enough) {
  if (noise == 0) return any_snr;
  if (!std::isfinite(noise)) return 0;
  const Matrix& y = call.y;
  const auto& bias = call.options.bias;
  const float snr = call.kernels.output_energy(
      {address_of(y, row, 0), y.columns, y.type, y.column_stride}, bias ? &*bias : nullptr,
      1 / static_cast<float>(std::sqrt(noise)), static_cast<float>(enough));
  // Noise may have taken an output out of its type's range.
  return std::isfinite(snr) ? snr : 0;
}

/// Many rows share the call's bound, so that the better ones make up for the worse.
class SharedBound {
 public:
  SharedBound(const Call& call, RowSet rows, std::span<const double> noise)
      : call_(call), rows_(rows), noise_(noise), snrs_(rows.count) {}

  std::vector<std::int64_t> rows_over() {
    // A part of each row mostly shows that all is well.
    measure(1.1 * least_call_snr);
    if (surplus() < 0) measure(any_snr);

    std::vector<std::int64_t> worst;
    for (std::int64_t i = 0; i < rows_.count; ++i) {
      if (snrs_[i] < least_call_snr) worst.push_back(i);
    }
    std::ranges::sort(worst, {}, [&](std::int64_t i) { return std::pair(snrs_[i], i); });
    std::vector<std::int64_t> over;
    double left = surplus();
    for (const std::int64_t i : worst) {
      if (snrs_[i] >= least_row_snr && left >= 0) break;
      left -= surplus_of(i);
      over.push_back(rows_[i]);
    }
    std::ranges::sort(over);
    return over;
  }

 private:
  void measure(double enough) {
    parallel_for(call_.executor, rows_.count, call_.y.columns / 16 + 50, [&](std::int64_t i) {
      if (i + 2 < rows_.count) prefetch_start(call_, rows_[i + 2]);
      snrs_[i] = snr_of(call_, rows_[i], noise_[i], enough);
    });
  }

  /// The energy that a row has beyond what the call's bound asks of it, if it keeps its own.
  [[nodiscard]] double surplus_of(std::int64_t i) const {
    const bool counts = snrs_[i] >= least_row_snr && noise_[i] > 0;
    return counts ? noise_[i] * (snrs_[i] - least_call_snr) : 0;
  }

  [[nodiscard]] double surplus() const {
    double sum = 0;
    for (std::int64_t i = 0; i < rows_.count; ++i) sum += surplus_of(i);
    return sum;
  }

  const Call& call_;
  RowSet rows_;
  std::span<const double> noise_;
  std::vector<double> snrs_;
};

}  // namespace

std::vector<std::int64_t> rows_over_bound(const Call& call, RowSet rows,
                                          std::span<const double> noise) {
  if (rows.count > batch_invariant_rows) return SharedBound(call, rows, noise).rows_over();
  // Each of few rows is judged as if it were the whole call.
  std::vector<std::int64_t> over;
  for (std::int64_t i = 0; i < rows.count; ++i) {
    if (i + 1 < rows.count) prefetch_start(call, rows[i + 1]);
    if (snr_of(call, rows[i], noise[i], least_call_snr) < least_call_snr) over.push_back(rows[i]);
  }
  return over;
}

}  // namespace packmul
