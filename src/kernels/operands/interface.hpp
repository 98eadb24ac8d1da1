#pragma once

// What training's operands need of a back end. Like kernels/interface.hpp, it holds no code.

#include "formats/small_floats.hpp"
#include "kernels/interface.hpp"
#include "packmul/operand.hpp"

namespace packmul {

/// Rows of values, amaxes and factors are padded with zeros to a multiple of this.
inline constexpr int row_unit = 128;

/// One row on its way to codes.
struct RowToEncode {
  const float* values;
  std::int64_t columns;
  /// Values are multiplied by these, or for float32 scales divided. NaN gives zero codes.
  const float* factors;
  /// 0 if each column has a factor, else the lines that share one.
  std::int64_t lines_a_factor;
  /// For stochastic rounding, and else null.
  const std::uint32_t* column_keys;
  std::uint32_t row_key;
  std::uint8_t* codes;
};

/// A factor of a product. Its outputs are the rows of the first, or the columns of the second, and
/// its depth is what the product sums over.
struct Side {
  Operand operand;
  ConstMatrix floats;  // counts instead, if it has data
  bool depth_in_rows;
  bool applies_scales;
  float unit;  // multiplies the codes
};

/// At most `task_outputs` outputs and `span_columns` of depth.
struct SidePart {
  const Side* side;
  std::int64_t first_output;
  int outputs;
  std::int64_t first_depth;
  int depth;
};

struct OperandArithmetic {
  /// Of one output of a prepared part.
  int span_bytes = 0;
  /// Lays out a part of the first factor, with room for `task_outputs` spans.
  void (*prepare)(const SidePart&, void* spans) = nullptr;
  /// Adds the products of prepared spans and a part of the second to `sums[row][task_outputs]`.
  void (*multiply)(const SidePart&, const void* spans, int rows, float* sums,
                   bool use_amx) = nullptr;
};

/// Amaxes are the bits of magnitudes, whose order as integers puts NaN and Inf on top.
struct OperandKernels {
  /// The amax of each run of 16 or 32 values.
  void (*measure_runs)(const float* values, std::int64_t count, int run,
                       std::int32_t* amaxes) = nullptr;
  /// Magnitudes above `limit` do not count.
  void (*raise_amaxes)(const float* values, std::int64_t count, std::int32_t limit,
                       std::int32_t* amaxes) = nullptr;
  /// Writes exactly `count` scales of the operand's type.
  void (*choose_scales)(const Operand&, ScaleRule, const std::int32_t* amaxes, std::int64_t count,
                        void* scales, float* factors) = nullptr;
  void (*encode)(const Operand&, const RowToEncode&) = nullptr;
  /// Up to `span_columns` values of a row, all scales applied but the tensor's.
  void (*decode)(const Operand&, std::int64_t row, std::int64_t first_column, int count,
                 float* values) = nullptr;
  /// `totals += sums * row_scales * column_scales`, and clears the sums.
  void (*add_scaled)(float* sums, int rows, const float* row_scales, const float* column_scales,
                     float* totals) = nullptr;

  OperandArithmetic floats;
  OperandArithmetic bfloats;
  /// For two MX operands with `to_integers`, whose blocks run along the depth.
  OperandArithmetic integers;
};

}  // namespace packmul
