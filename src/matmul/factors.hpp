#pragma once

// What both products of a low-rank term share.

#include <array>
#include <cstdint>

#include "matmul/call.hpp"

namespace packmul {

/// The factors as a pass meets them, and the arithmetic that it gives them.
struct Factors {
  enum class Method : std::uint8_t { Dots, Floats, BFloats, Shorts };

  /// `arithmetic` is that of the weight.
  Factors(const Call& call, Arithmetic arithmetic, std::int64_t block_rows);

  [[nodiscard]] bool uses_panels() const { return method != Method::Dots; }
  /// The room for `task_tiles` tiles of panels.
  [[nodiscard]] std::int64_t panel_bytes(int columns) const {
    return task_tiles * (tile_rows * columns * value_bytes + line_bytes);
  }

  ConstMatrix down;
  ConstMatrix up;
  Method method;
  const PanelKernels& kernels;
  int value_bytes;
  std::int64_t rank;  // padded to whole lines
};

/// Up to this many rows, transposing the factors into panels costs more than it saves.
inline constexpr int most_dot_rows = 16;
static_assert(most_dot_rows >= batch_invariant_rows);

using TileValues = std::array<float, tile_rows * span_columns>;

/// A tile of the matrix, with zeros beyond its edges. It lies in `copy` if it cannot stay in place.
DenseTile tile_of(const BackendKernels& kernels, const ConstMatrix& matrix, std::int64_t first_row,
                  std::int64_t first_column, int columns, TileValues& copy);

}  // namespace packmul
