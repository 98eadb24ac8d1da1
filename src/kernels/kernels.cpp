// The table of one back end. The build compiles this file once for each instruction set.
//
// Nothing under src/kernels may call an inline function or template from outside its namespace, the
// standard library's included: the linker could keep this copy for processors that cannot run it.

#include "kernels/convert.hpp"
#include "kernels/decode/expand.hpp"
#include "kernels/energies.hpp"
#include "kernels/epilogue.hpp"
#include "kernels/floats/gemm.hpp"
#include "kernels/floats/gemm_transposed.hpp"
#include "kernels/prepare/round_bfloats.hpp"
#include "kernels/probes.hpp"
#if PACKMUL_HAS_INT8
#include "kernels/integers/gemm.hpp"
#include "kernels/integers/gemm_expanding.hpp"
#include "kernels/prepare/round_int8.hpp"
#endif
// NEON multiplies int16 no faster than float32.
#define PACKMUL_HAS_SHORT_PANELS (PACKMUL_HAS_INT8 && !PACKMUL_HAS_NEON)
#if PACKMUL_HAS_SHORT_PANELS
#include "kernels/floats/short_panel.hpp"
#endif

namespace packmul::PACKMUL_ISA {

extern const Int8Kernels int8_kernels;
extern const OperandKernels operand_kernels;
extern const OperatorKernels operator_kernels;
extern const OperatorKernels operator_kernels_with_bf16;
#if PACKMUL_HAS_SDOT
extern const OperandKernels operand_kernels_with_i8mm;
#endif

namespace {

template <Layout L>
consteval FormatKernels kernels_for() {
  FormatKernels table;
  table.decode_step = decode_step<L>;
  table.multiply_floats = multiply_floats<L>;
#if PACKMUL_HAS_BF16
  table.multiply_bfloats = multiply_bfloats<L>;
#endif
#if PACKMUL_HAS_INT8
  if constexpr (L.family == Family::Codes && has_byte_levels<L>) {
    constexpr Layout integers = is_grouped<L> ? in_integers<L> : L;
    table.multiply_int8 = multiply_int8<integers>;
    table.add_outliers = add_outliers<L>;
    table.rounding = rounding_for<integers>();
    table.rounding.jitters_steps = has_jitter<integers>;
    if constexpr (has_float_table<L>)
      table.rounding.level_error = float_table<L.element>.byte_error;
  } else if constexpr (L.family == Family::Codes && has_vnni) {
    table.multiply_int8 = multiply_rounded<L>;
    table.add_outliers = add_outliers<L>;
    table.rounding = {.group = step_columns, .jitters_steps = true};
    table.least_int8_rows = 24;
  }
#endif
  return table;
}

template <Layout L>
requires needs_expanding<L>
consteval FormatKernels kernels_for() {
  FormatKernels table;
  table.decode_step = decode_step<L>;
  table.multiply_floats = multiply_expanded<L, multiply_floats<expanded<L>>, span_columns * 4>;
#if PACKMUL_HAS_BF16
  table.multiply_bfloats = multiply_expanded<L, multiply_bfloats<expanded<L>>, span_columns * 2>;
#endif
#if PACKMUL_HAS_INT8
  table.multiply_int8 = multiply_int8_expanding<L>;
  table.add_outliers = add_outliers<L>;
  table.rounding = rounding_for<expanded<L>>();
  table.rounding.jitters_steps = has_jitter<expanded<L>>;
#endif
  return table;
}

constexpr auto format_kernels = for_each_format(
    []<std::size_t Index>() consteval { return kernels_for<format_specs[Index].layout>(); });

template <int Pack, auto Dot>
consteval PanelKernels panel_kernels() {
  using Long = FloatPanel<Pack, Dot>;
  using Short = FloatPanel<Pack, Dot, task_outputs>;
  return {.multiply_transposed = multiply_transposed<Long>,
          .down = {pack_dense<Long>, multiply_dense<Long>},
          .up = {pack_dense<Short>, multiply_dense<Short>}};
}

consteval BackendKernels make_table([[maybe_unused]] bool use_bf16) {
  BackendKernels table{.formats = format_kernels};
  table.int8 = &int8_kernels;
  table.operands = &operand_kernels;
  table.operators = &operator_kernels;
  table.stream_tiles = stream_tiles;
  table.widen = widen;
  table.multiply_each = multiply_each;
  table.prepare_floats = prepare_floats<DType::Float32>;
  table.finish = finish;
  table.finish_block = finish_block;
  table.add_squares = add_squares;
  table.float_panels = panel_kernels<1, multiply_add_shared>();
  table.multiply_few_transposed = multiply_few_transposed;
  table.add_dots = add_dots;
  table.read_memory = read_memory;
  table.spin_floats = spin<F32, float_step, 1>;
#if PACKMUL_HAS_INT8
  table.prepare_int8 = prepare_int8;
  table.predict_int8 = predict_int8;
  table.start_sums = start_sums;
  table.spin_int8 = spin<U32, int8_step, 4>;
#endif
#if PACKMUL_HAS_SHORT_PANELS
  table.short_panels.down = {pack_shorts<span_columns>, multiply_dense<ShortPanel<span_columns>>};
  table.short_panels.up = {pack_shorts<task_outputs>, multiply_dense<ShortPanel<task_outputs>>};
  table.round_to_shorts = round_to_shorts;
#endif
#if PACKMUL_HAS_BF16
  if (use_bf16) {
    table.operators = &operator_kernels_with_bf16;
    table.prepare_bfloats = prepare_floats<DType::BFloat16>;
    table.round_row_at_random = round_row_at_random;
    table.round_at_random = round_at_random;
    table.bfloat_panels = panel_kernels<2, add_dot_bfloats>();
    table.spin_bfloats = spin<F32, bfloat_step, 2>;
  }
#endif
  return table;
}

}  // namespace

constinit const BackendKernels kernels = make_table(true);
#if PACKMUL_HAS_BF16
constinit const BackendKernels kernels_without_bf16 = make_table(false);
#endif
#if PACKMUL_HAS_AMX
constinit const BackendKernels kernels_with_amx = [] {
  BackendKernels table = make_table(true);
  table.use_amx = true;
  table.spin_int8 = spin_amx<false>;
  table.spin_bfloats = spin_amx<true>;
  return table;
}();
#endif
#if PACKMUL_HAS_SDOT
constinit const BackendKernels kernels_with_i8mm = [] {
  BackendKernels table = make_table(true);
  table.use_i8mm = true;
  table.operands = &operand_kernels_with_i8mm;
  table.spin_int8 = spin_i8mm;
  return table;
}();
#endif

}  // namespace packmul::PACKMUL_ISA
