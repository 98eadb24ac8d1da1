#include "matmul/product.hpp"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "matmul/check.hpp"
#include "matmul/delta.hpp"
#include "matmul/pass.hpp"
#include "matmul/profiling.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

/// A dense product of such rows rounds its weights to bfloat16 too, but only after adding a delta.
bool is_in_bfloat16(const Call& call) {
  return call.x.type == DType::BFloat16 && call.y.type == DType::BFloat16 && !call.delta_product;
}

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

Arithmetic finer_than(Arithmetic arithmetic) {
  return arithmetic == Arithmetic::Int8 ? Arithmetic::BFloat16 : Arithmetic::Float32;
}

/// Runs all rows in the quickest arithmetic, and those that it has served badly in finer ones.
void run_passes(const Call& call, const Weight& base, ReadyInput ready = {}) {
  std::vector<std::int64_t> left;
  double surplus = 0;
  Arithmetic coarsest = call.access.allows_int8 ? Arithmetic::Int8 : Arithmetic::BFloat16;
  for (RowSet rows{.count = call.x.rows}; rows.count > 0; ready = {}) {
    const auto [arithmetic, profile] = choose_pass(call, base, rows.count, coarsest, surplus);
    const bool fits = ready.rows != nullptr && ready.rows->form.arithmetic == arithmetic &&
                      (ready.noise == nullptr) == (profile == nullptr);
    if (!fits) ready = {};
    if (profile == nullptr) return run_pass(call, arithmetic, rows, nullptr, ready.rows);
    RoundingNoise noise =
        ready.noise != nullptr ? *ready.noise : RoundingNoise(call, *profile, rows.count);
    run_pass(call, arithmetic, rows, &noise, ready.rows);
    left = rows_over_bound(rows, noise.outcomes(), surplus);
    rows = {std::ssize(left), left.data()};
    coarsest = finer_than(arithmetic);
  }
}

/// Sparse indices run along rows, so there the transposed product takes dense slabs of columns.
void multiply_transposed_base(const ConstMatrix& x, const Weight& base, const Matrix& y,
                              const LinearOptions& options, const Executor& executor,
                              const std::optional<ConstMatrix>& delta_product = std::nullopt) {
  if (!base.format().is_sparse()) {
    Call call(x, base, true, y, options, executor);
    call.delta_product = delta_product;
    return run_passes(call, base);
  }
  constexpr std::int64_t slab_values = 16 << 20;
  const std::int64_t fitting = slab_values / std::max<std::int64_t>(1, base.rows());
  const std::int64_t width = round_up(fitting + 1, span_columns);
  for (std::int64_t first = 0; first < y.columns; first += width) {
    const std::int64_t count = std::min(width, y.columns - first);
    LinearOptions part = options;
    if (part.bias) part.bias = part_of(*part.bias, first, count);
    if (part.residual) part.residual = columns_of(*part.residual, first, count);
    if (part.low_rank) part.low_rank->down = columns_of(part.low_rank->down, first, count);
    const Weight slab = base.slice_columns(first, first + count);
    const Weight dense = slab.converted(Format("int8"), executor);
    const Matrix outputs = columns_of(y, first, count);
    Call call(x, dense, true, outputs, part, executor);
    if (delta_product) call.delta_product = columns_of(*delta_product, first, count);
    run_passes(call, slab);
  }
}

/// Here an input order or scale applies to the outputs, so it comes after the tiles' product.
void multiply_transposed_to_channels(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                                     const LinearOptions& options, const Executor& executor,
                                     const std::optional<ConstMatrix>& delta_product) {
  const HeldAdditions& additions = *weight.additions();
  const Weight base = weight.base();
  // The check cannot see what dividing, cutting or adding does to a result.
  const bool only_moves = additions.tile_scale().empty() && base.columns() == y.columns &&
                          !delta_product && !options.bias && !options.residual;
  std::vector<float> sums(x.rows * base.columns());
  multiply_transposed_base(x, base, {sums.data(), x.rows, base.columns()},
                           {.precision = only_moves ? options.precision : Precision::Exact,
                            .backend = options.backend,
                            .low_rank = additions.tile_adapters(weight)},
                           executor);
  const BackendKernels& kernels = options.backend.kernels();
  const std::int64_t room = y.columns + tile_rows;
  std::vector<float> bias(room);
  if (options.bias) kernels.widen(*options.bias, bias.data());
  parallel_for(executor, y.rows, 2 * base.columns(), [&](std::int64_t row) {
    float* values = workspace(2 * room);
    additions.to_channels(&sums[row * base.columns()], values);
    for (const std::optional<ConstMatrix>& added : {delta_product, options.residual}) {
      if (!added) continue;
      kernels.widen(part_of_row(*added, row, 0, y.columns), values + room);
      std::transform(values, values + y.columns, values + room, values, std::plus());
    }
    kernels.finish(values, 1, bias.data(),
                   {address_of(y, row, 0), static_cast<int>(y.columns), y.type, y.column_stride});
  });
}

/// The dense product reads a matrix, so the rows of a source become one, a slab at a time.
std::vector<float> product_with_delta(const Call& call, const ConstMatrix& delta) {
  const RowSource* source = call.access.source;
  if (source == nullptr) return multiply_delta(call.x, delta, call.kernels, call.executor);
  constexpr std::int64_t slab_rows = 256;
  const std::int64_t stride = call.x.columns + tile_rows;
  std::vector<float> slab(std::min(slab_rows, call.x.rows) * stride);
  std::vector<float> product;
  for (std::int64_t first = 0; first < call.x.rows; first += slab_rows) {
    const ConstMatrix rows{slab.data(), std::min(slab_rows, call.x.rows - first), call.x.columns,
                           DType::Float32, stride};
    parallel_for(call.executor, rows.rows, stride / 4, [&](std::int64_t row) {
      source->read(call.access.first_row + first + row, &slab[row * stride]);
    });
    const std::vector<float> part = multiply_delta(rows, delta, call.kernels, call.executor);
    product.insert(product.end(), part.begin(), part.begin() + rows.rows * delta.rows);
  }
  return product;
}

LinearOptions options_for_base(const Weight& weight, LinearOptions options) {
  if (const HeldAdditions* additions = weight.additions()) {
    options.low_rank = additions->tile_adapters(weight);
    if (const std::vector<float>& scale = additions->tile_scale(); !scale.empty())
      options.input_scale = {scale.data(), std::ssize(scale)};
  }
  return options;
}

}  // namespace

PassChoice choose_pass(const Call& call, const Weight& base, std::int64_t rows, Arithmetic coarsest,
                       double surplus) {
  if (call.x.columns == 0) coarsest = Arithmetic::Float32;
  for (;;) {
    const Arithmetic arithmetic = choose_arithmetic(call, rows, coarsest);
    if (!needs_check(call, arithmetic, surplus)) return {arithmetic, nullptr};
    if (auto profile = profile_of(call, base); profile->unit != 0)
      return {arithmetic, std::move(profile)};
    coarsest = finer_than(arithmetic);
  }
}

ForwardCall::ForwardCall(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                         const LinearOptions& given, const Executor& executor)
    : base(weight.base()),
      options(options_for_base(weight, given)),
      call(x, base, false, y, options, executor) {
  if (const HeldAdditions* additions = weight.additions()) {
    call.input_order = additions->order();
    delta = additions->delta(weight);
    if (delta) call.delta_product.emplace();
  }
}

void multiply_forward(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                      const LinearOptions& options, const Executor& executor, ReadyInput ready,
                      RowAccess access) {
  if (y.rows == 0 || y.columns == 0) return;
  if (weight.additions() == nullptr) {
    Call call(x, weight, false, y, options, executor);
    call.access = access;
    return run_passes(call, weight, ready);
  }
  ForwardCall forward(x, weight, y, options, executor);
  forward.call.access = access;
  std::vector<float> added;
  if (forward.delta) {
    added = product_with_delta(forward.call, *forward.delta);
    forward.call.delta_product = {added.data(), y.rows, y.columns};
  }
  run_passes(forward.call, forward.base, ready);
}

void multiply_transposed(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                         const LinearOptions& options, const Executor& executor) {
  if (y.rows == 0 || y.columns == 0) return;
  const HeldAdditions* additions = weight.additions();
  if (additions == nullptr) return multiply_transposed_base(x, weight, y, options, executor);
  std::vector<float> added;
  std::optional<ConstMatrix> delta_product;
  if (const auto delta = additions->delta(weight)) {
    added = multiply_delta(x, transposed(*delta), options.backend.kernels(), executor);
    delta_product = {added.data(), y.rows, y.columns};
  }
  if (additions->moves_or_scales())
    return multiply_transposed_to_channels(x, weight, y, options, executor, delta_product);
  multiply_transposed_base(x, weight.base(), y, options_for_base(weight, options), executor,
                           delta_product);
}

}  // namespace packmul
