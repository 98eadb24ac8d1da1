#include "packmul/grouped_linear.hpp"

#include <algorithm>
#include <cstring>
#include <functional>

#include "matmul/product.hpp"
#include "matmul/routes.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/message.hpp"
#include "runtime/nested.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

using Rows = Routes::Rows;

void copy_row(const ConstVector& from, const Matrix& to, std::int64_t row) {
  const std::int64_t size = size_of(to.type);
  if (from.stride == 1 && to.column_stride == 1) {
    std::memcpy(address_of(to, row, 0), from.data, from.size * size);
    return;
  }
  for (std::int64_t i = 0; i < from.size; ++i)
    std::memcpy(address_of(to, row, i), part_of(from, i, 1).data, size);
}

/// Row `rows[i] / repeats` for each i, if those are evenly spaced.
template <class AnyMatrix>
std::optional<AnyMatrix> view_of(const AnyMatrix& matrix, Rows rows, std::int64_t repeats) {
  const std::int64_t first = rows[0] / repeats;
  const std::int64_t step = rows.size() > 1 ? rows[1] / repeats - first : 1;
  for (std::int64_t i = 2; i < std::ssize(rows); ++i) {
    if (rows[i] / repeats != first + i * step) return std::nullopt;
  }
  AnyMatrix view = rows_of(matrix, first, std::ssize(rows));
  view.row_stride *= step;
  return view;
}

Matrix room_for(Scratch& scratch, std::int64_t rows, std::int64_t columns, DType type) {
  return {scratch.take<std::uint8_t>(rows * columns * size_of(type)), rows, columns, type};
}

ConstMatrix gathered(const ConstMatrix& x, Rows rows, std::int64_t repeats) {
  if (const auto view = view_of(x, rows, repeats)) return *view;
  thread_local Scratch scratch;
  const Matrix copy = room_for(scratch, std::ssize(rows), x.columns, x.type);
  for (std::int64_t i = 0; x.columns > 0 && i < copy.rows; ++i)
    copy_row(part_of_row(x, rows[i] / repeats, 0, x.columns), copy, i);
  return as_input(copy);
}

void multiply_group(const ConstMatrix& x, const Weight& weight, const Routes::Group& group,
                    const Matrix& y, const GroupedOptions& options, const Executor& executor) {
  LinearOptions own{.precision = options.precision, .backend = options.backend};
  if (options.biases) own.bias = part_of_row(*options.biases, group.expert, 0, y.columns);
  const ConstMatrix inputs = gathered(x, group.rows, y.rows / x.rows);
  const std::optional<Matrix> view = view_of(y, group.rows, 1);
  thread_local Scratch scratch;
  const Matrix outputs = view ? *view : room_for(scratch, inputs.rows, y.columns, y.type);
  if (options.transposed) {
    multiply_transposed(inputs, weight, outputs, own, executor);
  } else {
    multiply_forward(inputs, weight, outputs, own, executor);
  }
  for (std::int64_t i = 0; !view && i < outputs.rows; ++i)
    copy_row(part_of_row(as_input(outputs), i, 0, y.columns), y, group.rows[i]);
}

void clear_rows(const Matrix& y, Rows rows) {
  constexpr float zero = 0;  // in every type
  for (const std::int64_t row : rows) copy_row({&zero, y.columns, y.type, 0}, y, row);
}

void multiply_groups(const ConstMatrix& x, std::int64_t count,
                     const std::function<Weight(std::int64_t)>& expert_at, Rows experts,
                     const Matrix& y, const GroupedOptions& options, const Executor& executor) {
  if (std::ssize(experts) != y.rows) {
    fail("grouped_linear: ", y.rows, " rows of output need as many experts, not ", experts.size(),
         ".");
  }
  if (x.rows < 0 || (x.rows == 0 ? y.rows : y.rows % x.rows) != 0) {
    fail("grouped_linear: the output's ", y.rows, " rows are no multiple of the input's ", x.rows,
         ".");
  }
  const Weight first = expert_at(0);
  check_sizes("grouped_linear", {nullptr, y.rows, x.columns}, first, options.transposed, y, {});
  if (const auto& it = options.biases; it && (it->rows != count || it->columns != y.columns)) {
    fail("grouped_linear: the biases must be ", count, " x ", y.columns, ", not ", it->rows, " x ",
         it->columns, ".");
  }
  const Routes routes(experts, count);
  if (y.columns == 0) return;
  if (y.column_stride == 1 && y.row_stride == y.columns)
    prefer_huge_pages(y.data, y.rows * y.columns * size_of(y.type));
  const std::int64_t groups = std::ssize(routes.groups());
  nested_for(executor, groups, product_cycles(y.rows + 2 * groups, first),
             [&](std::int64_t i, const Executor& team) {
               const Routes::Group& group = routes.groups()[i];
               if (group.expert < 0) return clear_rows(y, group.rows);
               multiply_group(x, expert_at(group.expert), group, y, options, team);
             });
}

}  // namespace

void grouped_linear(ConstMatrix x, const Weight& stack, std::span<const std::int64_t> experts,
                    Matrix y, const GroupedOptions& options, const Executor& executor) {
  if (stack.experts() == 0) fail("grouped_linear: the weight is no stack. Use stacked().");
  const auto expert_at = [&](std::int64_t i) { return stack.expert(i); };
  multiply_groups(x, stack.experts(), expert_at, experts, y, options, executor);
}

void grouped_linear(ConstMatrix x, std::span<const Weight> weights,
                    std::span<const std::int64_t> experts, Matrix y, const GroupedOptions& options,
                    const Executor& executor) {
  if (weights.empty()) fail("grouped_linear: it needs at least one expert.");
  for (const Weight& it : weights) {
    if (it.experts() > 0 || it.rows() != weights[0].rows() ||
        it.columns() != weights[0].columns()) {
      fail("grouped_linear: each expert must be one matrix of ", weights[0].rows(), " x ",
           weights[0].columns(), ", as the first is.");
    }
  }
  const auto expert_at = [&](std::int64_t i) { return weights[i]; };
  multiply_groups(x, std::ssize(weights), expert_at, experts, y, options, executor);
}

}  // namespace packmul
