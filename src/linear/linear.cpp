#include "packmul/linear.hpp"

#include "linear/pass.hpp"
#include "runtime/message.hpp"

namespace packmul {
namespace {

void check_sizes(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                 const LinearOptions& options) {
  if (x.rows < 0 || x.columns != weight.columns()) {
    fail("linear: the input is ", x.rows, " x ", x.columns, ", but a ", weight.rows(), " x ",
         weight.columns(), " weight takes rows of ", weight.columns(), " values.");
  }
  if (y.rows != x.rows || y.columns != weight.rows()) {
    fail("linear: the output must be ", x.rows, " x ", weight.rows(), ", not ", y.rows, " x ",
         y.columns, ".");
  }
  if (options.bias && options.bias->size != weight.rows()) {
    fail("linear: the bias has ", options.bias->size, " values, but the weight has ", weight.rows(),
         " rows.");
  }
}

Arithmetic choose_arithmetic(const Call& call) {
  const bool fast = call.options.precision == Precision::Fast;
  if (fast && call.format_kernels.multiply_int8 != nullptr) return Arithmetic::Int8;
  // A dense bfloat16 product rounds its weights to bfloat16 too.
  const bool may_round = fast || (call.x.type == DType::BFloat16 && call.y.type == DType::BFloat16);
  const bool whole_steps = call.columns_before == 0 && call.columns_after == 0;
  if (may_round && whole_steps && call.kernels.prepare_bfloats != nullptr &&
      call.x.rows > call.kernels.direct_float_rows) {
    return Arithmetic::BFloat16;
  }
  return Arithmetic::Float32;
}

}  // namespace

void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
            const Executor& executor) {
  check_sizes(x, weight, y, options);
  if (y.rows == 0 || y.columns == 0) return;
  const Call call(x, weight, y, options, executor);
  const std::vector<std::int64_t> refused =
      run_pass(call, choose_arithmetic(call), {.count = x.rows});
  if (!refused.empty()) run_pass(call, Arithmetic::Float32, {std::ssize(refused), refused.data()});
}

}  // namespace packmul
