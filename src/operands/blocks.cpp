#include "operands/blocks.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "formats/byte_scales.hpp"
#include "formats/elements.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"

namespace packmul {

Operand checked(const char* operation, const Operand& operand) {
  if (operand.rows < 0 || operand.columns < 0 || operand.block_rows < 1 ||
      operand.block_columns < 1) {
    fail(operation, ": there is no ", operand.rows, " x ", operand.columns,
         " operand in blocks of ", operand.block_rows, " x ", operand.block_columns, ".");
  }
  if (operand.rows == 0 || operand.columns == 0) return operand;
  if (operand.codes == nullptr || operand.scales == nullptr)
    fail(operation, ": an operand needs both codes and scales.");
  Operand fitted = operand;
  fitted.block_rows = std::min(operand.block_rows, operand.rows);
  fitted.block_columns = std::min(operand.block_columns, operand.columns);
  return fitted;
}

float scale_at(const Operand& operand, std::int64_t index) {
  if (operand.scale_type == BlockScale::Float32)
    return static_cast<const float*>(operand.scales)[index];
  const std::uint32_t byte = static_cast<const std::uint8_t*>(operand.scales)[index];
  if (operand.scale_type == BlockScale::E8M0) return scale_from_bits(ScaleType::E8M0, byte);
  const float size = (byte & 0x7F) == 0x7F ? NAN : float8_scale(byte);
  return byte < 0x80 ? size : -size;
}

void dequantize(const Operand& operand, Matrix values, Backend backend, const Executor& executor) {
  const Operand source = checked("dequantize", operand);
  if (values.rows != source.rows || values.columns != source.columns) {
    fail("dequantize: the output must be ", source.rows, " x ", source.columns, ", not ",
         values.rows, " x ", values.columns, ".");
  }
  const BackendKernels& kernels = backend.kernels();
  // Adding -0 changes no number, not even a zero.
  std::array<float, span_columns + tile_rows> nothing;
  nothing.fill(-0.0F);
  parallel_for(executor, source.rows, source.columns, [&](std::int64_t row) {
    alignas(line_bytes) std::array<float, span_columns + tile_rows> piece;
    for (std::int64_t first = 0; first < source.columns; first += span_columns) {
      const auto count =
          static_cast<int>(std::min<std::int64_t>(span_columns, source.columns - first));
      kernels.operands->decode(source, row, first, count, piece.data());
      kernels.finish(piece.data(), source.tensor_scale, nothing.data(),
                     {address_of(values, row, first), count, values.type, values.column_stride});
    }
  });
}

}  // namespace packmul
