#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>

#include "kernels/interface.hpp"
#include "matmul/row_access.hpp"
#include "packmul/linear.hpp"
#include "tiles/int8_geometry.hpp"

namespace packmul {

/// Throws an Error unless the sizes of a product's arguments match.
void check_sizes(const char* operation, const ConstMatrix& x, const Weight& weight, bool transposed,
                 const Matrix& y, const LinearOptions& options);

/// The tiles of a task, `step` apart.
struct TaskTiles {
  std::int64_t first;
  std::int64_t step;
  int count;

  std::int64_t operator[](int index) const { return first + index * step; }
  /// So many have neighbouring outputs.
  [[nodiscard]] int run() const { return step == 1 ? count : 1; }
};

/// The columns of y that some tiles give, after `skipped` lanes that lie before the view.
struct OutputRange {
  std::int64_t begin;
  int count;
  int skipped;
};

enum class Arithmetic : std::uint8_t { Int8, BFloat16, Float32 };

/// Some rows of x and y: those listed, or without a list the first `count`.
struct RowSet {
  std::int64_t count = 0;
  const std::int64_t* list = nullptr;

  std::int64_t operator[](std::int64_t i) const { return list == nullptr ? i : list[i]; }
};

/// The checked arguments of a product, and the whole tiles and records that cover the weight's
/// view. Columns and steps count inputs, and tiles count outputs, in a transposed product too.
struct Call {
  Call(const ConstMatrix& x, const Weight& weight, bool transposed, const Matrix& y,
       const LinearOptions& options, const Executor& executor);

  [[nodiscard]] Task task(const TaskTiles& some, const void* activations, int rows,
                          float* sums) const;
  /// `step_count` steps of outputs from `step` on, or as many as are left.
  [[nodiscard]] TransposedTask transposed_task(std::int64_t step, std::int64_t step_count,
                                               const void* activations, int rows,
                                               float* sums) const;
  [[nodiscard]] OutputRange outputs_of(std::int64_t first_tile, int most_tiles) const {
    const std::int64_t origin = first_tile * tile_rows - outputs_before;
    const std::int64_t begin = std::max<std::int64_t>(origin, 0);
    const std::int64_t end = std::min(y.columns, origin + most_tiles * tile_rows);
    return {begin, static_cast<int>(end - begin), static_cast<int>(begin - origin)};
  }
  /// Without a bias it leaves the values as they are.
  void read_bias(std::int64_t begin, int count, float* values) const;
  [[nodiscard]] const TileHead& head(std::int64_t tile) const {
    return *reinterpret_cast<const TileHead*>(heads + tile * tile_stride);
  }

  const ConstMatrix& x;
  const Matrix& y;
  const LinearOptions& options;
  const Executor& executor;
  const BackendKernels& kernels;
  const FormatKernels& format_kernels;
  /// Its group is 0 where the format has no product in integers.
  Rounding rounding;
  GroupedHead grouped{};
  const LowRank* low_rank;  // null unless it adds something
  /// These two come from a weight's additions: the column of x for each input, if they have an
  /// order, and the product of x and the delta in float32, of y's size.
  std::span<const std::int32_t> input_order;
  std::optional<ConstMatrix> delta_product;
  RowAccess access;

  std::int64_t inputs;  // under an input order, x may have fewer columns
  bool transposed;
  bool is_sparse;
  bool has_row_scales;
  double fill;  // the size of sparse tiles as a share of dense ones
  float scale;
  const std::uint8_t* heads;
  const std::uint8_t* tiles;
  std::size_t tile_stride;
  /// The step of the stored tiles at which `tiles`, or the outputs of a transposed product, start.
  std::int64_t first_step = 0;
  int outputs_before;
  std::int64_t tile_count;
  int columns_before;
  int columns_after;
  std::int64_t steps;
};

}  // namespace packmul
