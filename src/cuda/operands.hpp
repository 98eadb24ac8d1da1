#pragma once

// Training's operands on an NVIDIA GPU, bit for bit as packmul/operand.hpp makes them. What
// kernels.hpp says of addresses and streams holds here too.
//
// Short blocks are 16 or 32 values of one row or column. Each side of a long block is 1, a multiple
// of 64, or all of the matrix. No others can be measured or quantized.

#include "cuda/kernels.hpp"
#include "packmul/operand.hpp"

namespace packmul::cuda {

/// Raises each long block's amax to its largest magnitude, among the finite ones if so asked.
void raise_amaxes(const ConstMatrix& values, std::int64_t block_rows, std::int64_t block_columns,
                  bool only_finite, float* amaxes, Stream stream);

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::Floor;
  /// Either makes the rounding stochastic.
  std::optional<std::uint64_t> seed = std::nullopt;
  const std::uint64_t* seed_on_device = nullptr;
  std::int64_t first_row = 0;
  /// Takes the place of the operand's, unless it is null.
  const float* tensor_scale = nullptr;
};

/// It measures short blocks itself. For long ones `least_peaks` come from `raise_amaxes`.
void quantize_operand(const ConstMatrix& values, const OperandCopy& copy,
                      const QuantizeOptions& options, Stream stream);

/// Blocks may have any shape. `tensor_scale` is as above.
void dequantize(const Operand& operand, const float* tensor_scale, const Matrix& values,
                Stream stream);

}  // namespace packmul::cuda
