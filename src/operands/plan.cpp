#include "operands/plan.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "operands/blocks.hpp"
#include "runtime/arithmetic.hpp"

namespace packmul {
namespace {

bool is_float(const Side& side) { return side.floats.data != nullptr; }

std::int64_t block_depth(const Side& side) {
  return side.depth_in_rows ? side.operand.block_rows : side.operand.block_columns;
}

/// Near the ends of float32's range bfloat16 flushes to zero, and scaled sums overflow.
bool has_usual_range(const Side& side) {
  if (is_float(side)) return true;
  const Operand& operand = side.operand;
  const std::int64_t count = scale_rows(operand) * scale_columns(operand);
  float largest = 1;
  if (operand.scale_type == BlockScale::E8M0) {
    const auto* bytes = static_cast<const std::uint8_t*>(operand.scales);
    std::uint8_t top = 0;  // plus one, which takes NaN's 255 to zero
    for (std::int64_t i = 0; i < count; ++i)
      top = std::max(top, static_cast<std::uint8_t>(bytes[i] + 1));
    largest = std::ldexp(1.0F, top - 128);
  } else if (operand.scale_type == BlockScale::Float32) {
    largest = 0;
    for (std::int64_t i = 0; i < count; ++i)
      largest = std::max(largest, std::abs(scale_at(operand, i)));
  }
  return largest >= 0x1p-50F && largest <= 0x1p40F;
}

bool fits_integers(const Side& side, std::int64_t depth) {
  const Operand& operand = side.operand;
  return !is_float(side) && operand.scale_type == BlockScale::E8M0 &&
         facts_of(operand).to_integers > 0 &&
         block_depth(side) == std::min<std::int64_t>(depth, step_columns) &&
         operand.block_rows * operand.block_columns == block_depth(side);
}

/// bfloat16 has 8 significant bits.
bool values_fit_bfloats(const Side& side) {
  if (is_float(side)) return side.floats.type == DType::BFloat16;
  const Operand& operand = side.operand;
  return operand.scale_type == BlockScale::E8M0 ||
         (operand.scale_type == BlockScale::E4M3 && operand.code_type != CodeType::Int8);
}

bool can_scale_after(const Side& side, std::int64_t depth) {
  return !is_float(side) &&
         (block_depth(side) == depth || block_depth(side) % (span_columns / 2) == 0);
}

}  // namespace

ProductPlan plan_product(const Side& a, const Side& b, std::int64_t depth,
                         const BackendKernels& kernels) {
  const OperandKernels& own = *kernels.operands;
  ProductPlan plan{.a = a,
                   .b = b,
                   .arithmetic = &own.floats,
                   .span_depth = span_columns,
                   .scales_a_after = false,
                   .scales_b_after = false,
                   .run_depth = round_up(depth, span_columns),
                   .gain_a = a.operand.tensor_scale,
                   .gain_b = b.operand.tensor_scale};
  if (!has_usual_range(a) || !has_usual_range(b)) return plan;

  // The matrix unit multiplies bfloat16 faster than the vector unit can scale integers.
  if (own.integers.multiply != nullptr && !kernels.use_amx && fits_integers(a, depth) &&
      fits_integers(b, depth)) {
    plan.arithmetic = &own.integers;
    for (Side* side : {&plan.a, &plan.b}) {
      side->applies_scales = false;
      side->unit = facts_of(side->operand).to_integers;
    }
    plan.gain_a /= plan.a.unit;
    plan.gain_b /= plan.b.unit;
    return plan;
  }

  const auto is_exact = [&](const Side& side) {
    return values_fit_bfloats(side) || can_scale_after(side, depth);
  };
  if (kernels.prepare_bfloats == nullptr || !is_exact(a) || !is_exact(b)) return plan;
  plan.arithmetic = &own.bfloats;
  plan.scales_a_after = !values_fit_bfloats(a);
  plan.scales_b_after = !values_fit_bfloats(b);
  plan.a.applies_scales = !plan.scales_a_after;
  plan.b.applies_scales = !plan.scales_b_after;
  std::int64_t run = 0;
  for (const Side* side : {&plan.a, &plan.b}) {
    if (!side->applies_scales && block_depth(*side) < depth)
      run = std::gcd(run, block_depth(*side));
  }
  if (run > 0) plan.run_depth = run;
  if (run % span_columns != 0) plan.span_depth = span_columns / 2;
  return plan;
}

}  // namespace packmul
