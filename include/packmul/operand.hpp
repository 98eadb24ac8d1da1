#pragma once

// The matrices of training in MX and FP8: plain codes and scales, made anew at each step.

#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "packmul/backend.hpp"
#include "packmul/executor.hpp"
#include "packmul/matrix.hpp"

namespace packmul {

enum class CodeType : std::uint8_t {
  E4M3,
  E5M2,
  E2M3,
  E3M2,
  E2M1,  // two to a byte, the even column in the low half
  Int8,  // stands for code / 64
};

enum class BlockScale : std::uint8_t { E8M0, E4M3, Float32 };

/// A quantized matrix in the caller's memory. A value is its code times its block's scale times
/// `tensor_scale`. Codes and scales lie row after row with no gaps. Blocks at the edges may be
/// short.
struct Operand {
  std::uint8_t* codes = nullptr;
  void* scales = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t block_rows = 1;
  std::int64_t block_columns = 32;
  CodeType code_type = CodeType::E4M3;
  BlockScale scale_type = BlockScale::E8M0;
  float tensor_scale = 1;
};

/// How an E8M0 scale is rounded.
enum class ScaleRule : std::uint8_t {
  Floor,  // the MX specification's; a block's largest values may clip
  Ceil,
};

struct OperandCopy {
  Operand operand;
  /// If not null, a magnitude for each block, which is scaled as if it held that too.
  const float* least_peaks = nullptr;
};

struct OperandOptions {
  ScaleRule scale_rule = ScaleRule::Floor;
  /// Rounds stochastically instead of to nearest even. A value's random number depends only on the
  /// seed, its column, and its row counted from `first_row`.
  std::optional<std::uint64_t> seed = std::nullopt;
  std::int64_t first_row = 0;
  Backend backend = Backend();
};

/// Fills the codes and scales of all copies in one pass over `values`; scales that cover whole
/// columns take another. A block with NaN or Inf gets a NaN scale and zero codes. Only E4M3 scales
/// go with a `tensor_scale`.
void quantize_operands(ConstMatrix values, std::span<const OperandCopy> copies,
                       const OperandOptions& options = {}, const Executor& executor = Threads());

/// The largest magnitude among the finite values, from which nvfp4's tensor scale comes.
float finite_peak(ConstMatrix values, Backend backend = Backend(),
                  const Executor& executor = Threads());

void dequantize(const Operand& operand, Matrix values, Backend backend = Backend(),
                const Executor& executor = Threads());

struct ProductFactor {
  std::variant<Operand, ConstMatrix> matrix;
  bool transposed = false;
};

struct ProductOptions {
  std::optional<ConstVector> bias = std::nullopt;
  Backend backend = Backend();
};

/// y = a * b + bias. Nothing is rounded again: each product is exact, and sums are in float32.
void multiply(const ProductFactor& a, const ProductFactor& b, Matrix y,
              const ProductOptions& options = {}, const Executor& executor = Threads());

}  // namespace packmul
