// One back end's table for training's operands. It is compiled as kernels.cpp is, under its rules.

#include "kernels/operands/encode.hpp"
#include "kernels/operands/gemm.hpp"
#if PACKMUL_HAS_INT8
#include "kernels/operands/gemm_integers.hpp"
#endif

namespace packmul::PACKMUL_ISA {

namespace {

consteval OperandKernels make_table() {
  OperandKernels table;
  table.measure_runs = measure_runs;
  table.raise_amaxes = raise_amaxes;
  table.choose_scales = choose_scales;
  table.encode = encode;
  table.decode = decode_piece;
  table.add_scaled = add_scaled;
  table.floats = float_arithmetic<FloatWords, multiply_add_shared>;
#if PACKMUL_HAS_BF16
  table.bfloats = float_arithmetic<BFloatWords, add_dot_bfloats>;
#endif
#if PACKMUL_HAS_INT8
  table.integers = {sizeof(IntegerSpan), prepare_integers, multiply_integers};
#endif
  return table;
}

}  // namespace

extern constinit const OperandKernels operand_kernels = make_table();
#if PACKMUL_HAS_SDOT
extern constinit const OperandKernels operand_kernels_with_i8mm = [] {
  OperandKernels table = make_table();
  table.integers.multiply = multiply_integer_pairs;
  return table;
}();
#endif

}  // namespace packmul::PACKMUL_ISA
