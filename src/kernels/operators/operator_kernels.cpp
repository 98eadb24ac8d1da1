// One back end's table of the operators between products. It is compiled as kernels.cpp is.

#include "kernels/operators/attention.hpp"
#include "kernels/operators/images.hpp"
#include "kernels/operators/rows.hpp"
#include "kernels/operators/sampling.hpp"

namespace packmul::PACKMUL_ISA {
namespace {

template <class Pages>
consteval AttentionKernels attention_kernels() {
  return {Pages::pack, store_tokens<Pages>, load_token<Pages>, prepare_queries<Pages>,
          attend<Pages>};
}

consteval OperatorKernels make_table() {
  OperatorKernels table;
  table.norm = normalize;
  table.activate = activate;
  table.add_scaled = add_scaled_row;
  table.rotate = rotate;
  table.largest = largest_of;
  table.exact = table.fast = attention_kernels<FloatPages>();
#if PACKMUL_HAS_INT8
  table.fast = attention_kernels<ShortPages<WidenedBFloatDot>>();
#endif
  table.merge = merge_partials;
  table.exponentiate = exponentiate;
  table.sum_below = sum_below;
  table.copy_matrix = copy_matrix;
  table.gather_patch = gather_patch;
  table.finish_pixels = finish_pixels;
  return table;
}

}  // namespace

extern constinit const OperatorKernels operator_kernels = make_table();
#if PACKMUL_HAS_BF16
extern constinit const OperatorKernels operator_kernels_with_bf16 = [] {
  OperatorKernels table = make_table();
  table.fast = attention_kernels<ShortPages<BFloatDot>>();
  return table;
}();
#endif

}  // namespace packmul::PACKMUL_ISA
