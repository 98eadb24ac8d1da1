#include "packmul/linear.hpp"

#include <algorithm>

#include "linear/pass.hpp"
#include "linear/sparse.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

Arithmetic choose_arithmetic(const Call& call) {
  const bool fast = call.options.precision == Precision::Fast;
  if (call.is_sparse && (!fast || call.x.rows <= most_sparse_float_rows))
    return Arithmetic::Float32;
  const bool suits_int8 =
      call.rounding.group > 0 && call.x.rows >= call.format_kernels.least_int8_rows;
  if (fast && !call.transposed && suits_int8) return Arithmetic::Int8;
  // A dense bfloat16 product rounds its weights to bfloat16 too.
  const bool may_round = fast || (call.x.type == DType::BFloat16 && call.y.type == DType::BFloat16);
  if (!may_round || call.kernels.prepare_bfloats == nullptr) return Arithmetic::Float32;
  const bool whole_steps = call.columns_before == 0 && call.columns_after == 0;
  const bool suits_panels = call.transposed
                                ? call.x.rows > few_rows
                                : whole_steps && call.x.rows > call.kernels.direct_float_rows;
  return suits_panels ? Arithmetic::BFloat16 : Arithmetic::Float32;
}

void multiply(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
              const LinearOptions& options, const Executor& executor) {
  if (y.rows == 0 || y.columns == 0) return;
  const Call call(x, weight, transposed, y, options, executor);
  const std::vector<std::int64_t> refused =
      run_pass(call, choose_arithmetic(call), {.count = x.rows});
  if (!refused.empty()) run_pass(call, Arithmetic::Float32, {std::ssize(refused), refused.data()});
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
    multiply(x, weight.slice_columns(first, first + count).converted(Format("int8"), executor),
             true, outputs, part, executor);
  }
}

}  // namespace

void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
            const Executor& executor) {
  check_sizes("linear", x, weight, false, y, options);
  multiply(x, weight, false, y, options, executor);
}

void transposed_linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
                       const Executor& executor) {
  check_sizes("transposed_linear", x, weight, true, y, options);
  if (weight.format().is_sparse())
    return multiply_transposed_slabs(x, weight, y, options, executor);
  multiply(x, weight, true, y, options, executor);
}

}  // namespace packmul
