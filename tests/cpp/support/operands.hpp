#pragma once

#include <array>
#include <vector>

#include "support/array.hpp"

namespace packmul::test {

inline constexpr std::int64_t all = std::int64_t{1} << 40;

struct Kind {
  CodeType code_type;
  BlockScale scale_type;
  std::int64_t across;  // a block's size across the sum
  std::int64_t along;
  /// Of Gaussian values, relative to their norm.
  double rounding_error;
};

inline constexpr std::array kinds{Kind{CodeType::E4M3, BlockScale::E8M0, 1, 32, 0.05},
                                  Kind{CodeType::E5M2, BlockScale::E8M0, 1, 32, 0.08},
                                  Kind{CodeType::E2M3, BlockScale::E8M0, 1, 32, 0.05},
                                  Kind{CodeType::E3M2, BlockScale::E8M0, 1, 32, 0.08},
                                  Kind{CodeType::E2M1, BlockScale::E8M0, 1, 32, 0.15},
                                  Kind{CodeType::Int8, BlockScale::E8M0, 1, 32, 0.012},
                                  Kind{CodeType::E2M1, BlockScale::E4M3, 1, 16, 0.12},
                                  Kind{CodeType::E4M3, BlockScale::Float32, 1, all, 0.04},
                                  Kind{CodeType::E5M2, BlockScale::Float32, all, all, 0.07},
                                  Kind{CodeType::E4M3, BlockScale::Float32, 128, 128, 0.04},
                                  Kind{CodeType::E4M3, BlockScale::Float32, 3, 5, 0.04}};

/// In exactly the memory that it needs, so that AddressSanitizer sees any overrun.
struct Stored {
  Stored(const Array& values, const Kind& kind, bool down, const OperandOptions& options,
         int threads = 1)
      : operand{.rows = values.rows(),
                .columns = values.columns(),
                .block_rows = down ? kind.along : kind.across,
                .block_columns = down ? kind.across : kind.along,
                .code_type = kind.code_type,
                .scale_type = kind.scale_type,
                .tensor_scale = kind.scale_type == BlockScale::E4M3 ? 0.003F : 1} {
    const bool has_nibbles = kind.code_type == CodeType::E2M1;
    codes.resize(operand.rows * (has_nibbles ? (operand.columns + 1) / 2 : operand.columns));
    scales.resize(((operand.rows - 1) / operand.block_rows + 1) *
                  ((operand.columns - 1) / operand.block_columns + 1) *
                  (kind.scale_type == BlockScale::Float32 ? 4 : 1));
    operand.codes = codes.data();
    operand.scales = scales.data();
    quantize_operands(values.input(), std::array{OperandCopy{operand}}, options, Threads(threads));
  }

  [[nodiscard]] Array decoded(Backend backend) const {
    Array values(operand.rows, operand.columns);
    dequantize(operand, values.output(), backend);
    return values;
  }

  Operand operand;
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
};

}  // namespace packmul::test
