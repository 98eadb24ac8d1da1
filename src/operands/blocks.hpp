#pragma once

#include <cstdint>

#include "kernels/operands/interface.hpp"

namespace packmul {

inline const CodeFacts& facts_of(const Operand& operand) {
  return code_facts[static_cast<int>(operand.code_type)];
}

/// Neither overflows for a block of any size.
inline std::int64_t scale_rows(const Operand& operand) {
  return operand.rows == 0 ? 0 : (operand.rows - 1) / operand.block_rows + 1;
}

inline std::int64_t scale_columns(const Operand& operand) {
  return operand.columns == 0 ? 0 : (operand.columns - 1) / operand.block_columns + 1;
}

/// Throws an Error if the sizes make no sense. No block of the result is larger than the matrix.
Operand checked(const char* operation, const Operand& operand);

/// Without the tensor's scale.
float scale_at(const Operand& operand, std::int64_t index);

}  // namespace packmul
