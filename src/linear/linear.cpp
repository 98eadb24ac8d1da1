#include "packmul/linear.hpp"

#include <algorithm>
#include <vector>

#include "linear/check.hpp"
#include "linear/pass.hpp"
#include "linear/profiling.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

/// A dense product of such rows rounds its weights to bfloat16 too.
bool is_in_bfloat16(const Call& call) {
  return call.x.type == DType::BFloat16 && call.y.type == DType::BFloat16;
}

/// The quickest for so many rows of those from `coarsest` on.
Arithmetic choose_arithmetic(const Call& call, std::int64_t rows, Arithmetic coarsest) {
  const bool fast = call.options.precision == Precision::Fast;
  const bool suits_int8 = call.rounding.group > 0 && rows >= call.format_kernels.least_int8_rows;
  if (coarsest == Arithmetic::Int8 && fast && !call.transposed && suits_int8)
    return Arithmetic::Int8;
  const bool may_round = coarsest != Arithmetic::Float32 && (fast || is_in_bfloat16(call));
  const bool whole_steps = call.transposed || call.columns_before + call.columns_after == 0;
  const bool suits_bfloats = call.kernels.prepare_bfloats != nullptr && !call.is_sparse &&
                             whole_steps && rows > batch_invariant_rows;
  return may_round && suits_bfloats ? Arithmetic::BFloat16 : Arithmetic::Float32;
}

/// Whether it may lose more than `Precision::Exact` would, or must make up for earlier rows.
bool needs_check(const Call& call, Arithmetic arithmetic, double surplus) {
  if (call.options.precision == Precision::Exact || arithmetic == Arithmetic::Float32) return false;
  return arithmetic == Arithmetic::Int8 || !is_in_bfloat16(call) || call.low_rank != nullptr ||
         surplus < 0;
}

/// Runs all rows in the quickest arithmetic, and those that it has served badly in finer ones.
/// `original` has the same values as `weight`, and keeps their profile.
void multiply(const ConstMatrix& x, const Weight& weight, const Weight& original, bool transposed,
              const Matrix& y, const LinearOptions& options, const Executor& executor) {
  if (y.rows == 0 || y.columns == 0) return;
  const Call call(x, weight, transposed, y, options, executor);
  std::vector<std::int64_t> left;
  double surplus = 0;
  Arithmetic coarsest = x.columns == 0 ? Arithmetic::Float32 : Arithmetic::Int8;
  for (RowSet rows{.count = x.rows}; rows.count > 0;) {
    const Arithmetic arithmetic = choose_arithmetic(call, rows.count, coarsest);
    if (!needs_check(call, arithmetic, surplus)) return run_pass(call, arithmetic, rows);
    coarsest = arithmetic == Arithmetic::Int8 ? Arithmetic::BFloat16 : Arithmetic::Float32;
    const auto profile = profile_of(call, original);
    if (profile->unit == 0) continue;
    RoundingNoise noise(call, *profile, rows.count);
    run_pass(call, arithmetic, rows, &noise);
    left = rows_over_bound(rows, noise.outcomes(), surplus);
    rows = {std::ssize(left), left.data()};
  }
}

/// Sparse indices run along rows, so the transposed product takes dense slabs of columns.
void multiply_transposed_slabs(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                               const LinearOptions& options, const Executor& executor) {
  constexpr std::int64_t slab_values = 16 << 20;
  const std::int64_t fitting = slab_values / std::max<std::int64_t>(1, weight.rows());
  const std::int64_t width = round_up(fitting + 1, span_columns);
  for (std::int64_t first = 0; y.rows > 0 && first < y.columns; first += width) {
    const std::int64_t count = std::min(width, y.columns - first);
    Matrix outputs = y;
    outputs.data = address_of(y, 0, first);
    outputs.columns = count;
    LinearOptions part = options;
    if (part.bias) part.bias = part_of(*part.bias, first, count);
    if (part.low_rank && part.low_rank->gains.size > 0) {
      ConstMatrix& down = part.low_rank->down;
      down.data = part_of_row(down, 0, first, count).data;
      down.columns = count;
    }
    const Weight slab = weight.slice_columns(first, first + count);
    multiply(x, slab.converted(Format("int8"), executor), slab, true, outputs, part, executor);
  }
}

}  // namespace

void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
            const Executor& executor) {
  check_sizes("linear", x, weight, false, y, options);
  multiply(x, weight, weight, false, y, options, executor);
}

void transposed_linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
                       const Executor& executor) {
  check_sizes("transposed_linear", x, weight, true, y, options);
  if (weight.format().is_sparse())
    return multiply_transposed_slabs(x, weight, y, options, executor);
  multiply(x, weight, weight, true, y, options, executor);
}

}  // namespace packmul
