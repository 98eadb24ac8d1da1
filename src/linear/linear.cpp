#include "packmul/linear.hpp"

#include "linear/pass.hpp"
#include "runtime/message.hpp"

namespace packmul {
namespace {

void check_low_rank(const char* operation, const Weight& weight, const LowRank& term) {
  const auto& [down, up, gains] = term;
  if (gains.size >= 0 && down.rows == gains.size && down.columns == weight.columns() &&
      up.rows == weight.rows() && up.columns == gains.size) {
    return;
  }
  fail(operation, ": with ", gains.size, " gains and a ", weight.rows(), " x ", weight.columns(),
       " weight, down must be ", gains.size, " x ", weight.columns(), " and up ", weight.rows(),
       " x ", gains.size, ", not ", down.rows, " x ", down.columns, " and ", up.rows, " x ",
       up.columns, ".");
}

void check_sizes(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
                 const LinearOptions& options) {
  const char* operation = transposed ? "transposed_linear" : "linear";
  const std::int64_t inputs = transposed ? weight.rows() : weight.columns();
  const std::int64_t outputs = transposed ? weight.columns() : weight.rows();
  if (x.rows < 0 || x.columns != inputs) {
    fail(operation, ": the input is ", x.rows, " x ", x.columns, ", but a ", weight.rows(), " x ",
         weight.columns(), " weight takes rows of ", inputs, " values.");
  }
  if (y.rows != x.rows || y.columns != outputs) {
    fail(operation, ": the output must be ", x.rows, " x ", outputs, ", not ", y.rows, " x ",
         y.columns, ".");
  }
  if (options.bias && options.bias->size != outputs) {
    fail(operation, ": the bias has ", options.bias->size, " values, but the weight has ", outputs,
         transposed ? " columns." : " rows.");
  }
  if (options.low_rank) check_low_rank(operation, weight, *options.low_rank);
}

Arithmetic choose_arithmetic(const Call& call) {
  const bool fast = call.options.precision == Precision::Fast;
  if (fast && !call.transposed && call.format_kernels.multiply_int8 != nullptr)
    return Arithmetic::Int8;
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
  check_sizes(x, weight, transposed, y, options);
  if (y.rows == 0 || y.columns == 0) return;
  const Call call(x, weight, transposed, y, options, executor);
  const std::vector<std::int64_t> refused =
      run_pass(call, choose_arithmetic(call), {.count = x.rows});
  if (!refused.empty()) run_pass(call, Arithmetic::Float32, {std::ssize(refused), refused.data()});
}

}  // namespace

void linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
            const Executor& executor) {
  multiply(x, weight, false, y, options, executor);
}

void transposed_linear(ConstMatrix x, const Weight& weight, Matrix y, const LinearOptions& options,
                       const Executor& executor) {
  multiply(x, weight, true, y, options, executor);
}

}  // namespace packmul
