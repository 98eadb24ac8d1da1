#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "packmul/linear.hpp"

namespace packmul {

struct GroupedOptions {
  /// A row for each expert.
  std::optional<ConstMatrix> biases = std::nullopt;
  Precision precision = Precision::Fast;
  Backend backend = Backend();
  /// Multiplies as `transposed_linear` does.
  bool transposed = false;
};

/// The grouped GEMM of a mixture of experts, like ggml's `mul_mat_id`, in one parallel region:
///
///   y[i] = x[i / k] * stack.expert(experts[i])^T + biases[experts[i]],  k = y.rows / x.rows
///
/// So a token that is routed to k experts is in x only once. An expert of -1 gives a row of zeros.
/// The rows of each expert get the bits that one `linear` on just those rows gives.
void grouped_linear(ConstMatrix x, const Weight& stack, std::span<const std::int64_t> experts,
                    Matrix y, const GroupedOptions& options = {},
                    const Executor& executor = Threads());

/// The same for experts that are weights of their own, of one shape and any formats.
void grouped_linear(ConstMatrix x, std::span<const Weight> weights,
                    std::span<const std::int64_t> experts, Matrix y,
                    const GroupedOptions& options = {}, const Executor& executor = Threads());

}  // namespace packmul
