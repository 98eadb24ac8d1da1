#pragma once

#include "kernels/operands/interface.hpp"

namespace packmul {

/// How two factors are multiplied without rounding either.
struct ProductPlan {
  Side a;
  Side b;
  const OperandArithmetic* arithmetic;
  /// Kernels take so much depth at a time.
  int span_depth;
  /// Whether a side's scales multiply the sums, being too long to enter the kernel.
  bool scales_a_after;
  bool scales_b_after;
  /// So much depth shares the scales that come after. It is whole spans.
  std::int64_t run_depth;
  /// Each multiplies all sums. Their product might not fit a float.
  float gain_a;
  float gain_b;
};

/// The cheapest arithmetic that is exact. The sides' matrices and directions are filled in.
ProductPlan plan_product(const Side& a, const Side& b, std::int64_t depth,
                         const BackendKernels& kernels);

}  // namespace packmul
