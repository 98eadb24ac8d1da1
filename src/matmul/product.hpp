#pragma once

// A whole product: the choice of an arithmetic, its pass, and the passes that the check asks for.

#include <memory>

#include "matmul/call.hpp"
#include "matmul/noise.hpp"
#include "matmul/prepare.hpp"

namespace packmul {

struct PassChoice {
  Arithmetic arithmetic;
  /// Null unless the result must be checked.
  std::shared_ptr<const Profile> profile;
};

/// The quickest for so many rows, of the arithmetics from `coarsest` on. `base` has the call's
/// values, and keeps their profile. `surplus` is what `rows_over_bound` has left of earlier passes.
PassChoice choose_pass(const Call& call, const Weight& base, std::int64_t rows,
                       Arithmetic coarsest = Arithmetic::Int8, double surplus = 0);

/// An input that was prepared beforehand, with its noise for one weight if that is checked.
struct ReadyInput {
  const PreparedRows* rows = nullptr;
  const RoundingNoise* noise = nullptr;
};

/// The call of a forward product with the `base()` of a weight, which applies its additions.
struct ForwardCall {
  /// The delta's product is left for the caller to fill in.
  ForwardCall(const ConstMatrix& x, const Weight& weight, const Matrix& y,
              const LinearOptions& given, const Executor& executor);
  ForwardCall(const ForwardCall&) = delete;
  ForwardCall& operator=(const ForwardCall&) = delete;

  Weight base;
  LinearOptions options;
  std::optional<ConstMatrix> delta;
  Call call;
};

/// `linear` and `transposed_linear`, for arguments that have been checked.
void multiply_forward(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                      const LinearOptions& options, const Executor& executor, ReadyInput ready = {},
                      RowAccess access = {});
void multiply_transposed(const ConstMatrix& x, const Weight& weight, const Matrix& y,
                         const LinearOptions& options, const Executor& executor);

/// Roughly, to judge whether some products are worth threads.
inline std::int64_t product_cycles(std::int64_t rows, const Weight& weight) {
  return weight.rows() * weight.columns() / task_outputs * (rows + 2);
}

}  // namespace packmul
