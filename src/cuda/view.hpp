#pragma once

// A weight and a product as kernels take them, and what all kernels do with those.

#include "cuda/machine.hpp"
#include "cuda/numbers.hpp"
#include "formats/table.hpp"
#include "tiles/steps/values.hpp"

namespace packmul::cuda {

/// A warp takes eight steps at a time.
inline constexpr int span_steps = 8;
inline constexpr int span_columns = span_steps * step_columns;

struct View {
  const std::uint8_t* tiles;  // from the one that holds the first row
  std::size_t tile_stride;
  GroupedHead head;
  unsigned records_at;
  int first_row;  // in that tile
  int rows;
  int tile_count;
  int first_column;
  int columns;
  unsigned first_step;
  unsigned last_step;
  float scale;

  /// These two repeat the nearest of the view's, so that kernels need no shorter version.
  [[nodiscard]] PACKMUL_DEVICE const std::uint8_t* tile(int index) const {
    return tiles + (index < tile_count ? index : tile_count - 1) * tile_stride;
  }

  template <Layout L>
  [[nodiscard]] PACKMUL_DEVICE unsigned step(unsigned index) const {
    if constexpr (L.block == span_columns) return index;
    return index < first_step ? first_step : (index < last_step ? index : last_step);
  }

  [[nodiscard]] PACKMUL_DEVICE bool holds(int column) const {
    return static_cast<unsigned>(column) < static_cast<unsigned>(columns);
  }

  /// The view's column at which a stored step starts.
  [[nodiscard]] PACKMUL_DEVICE int column_of(unsigned step) const {
    return static_cast<int>(step * step_columns) - first_column;
  }
};

struct Call {
  View weight;
  ConstMatrix x;
  const float* divisors;
  ConstVector bias;  // null without one
  Matrix y;
  void* scratch;

  [[nodiscard]] PACKMUL_DEVICE EightFloats inputs(std::int64_t row, int column) const {
    EightFloats values = read_eight(x, row, column);
    divide(values, divisors, x.columns, column);
    return values;
  }

  /// `tile_row` counts from the first tile. What lies outside the result is dropped.
  PACKMUL_DEVICE void finish(int row, int tile_row, float sum) const {
    const int output = tile_row - weight.first_row;
    if (row >= y.rows || output < 0 || output >= weight.rows) return;
    sum *= weight.scale;
    if (bias.data != nullptr) sum += read_number(bias.data, output * bias.stride, bias.type);
    write_number(y.data, row * y.row_stride + output * y.column_stride, y.type, sum);
  }
};

template <std::size_t Format>
inline constexpr Layout layout_of = format_specs[Format].layout;

template <std::size_t Format>
using Table = std::remove_const_t<decltype(steps::table_of<layout_of<Format>>)>;

template <std::size_t Format>
PACKMUL_DEVICE_CONSTANT Table<Format> device_table = steps::table_of<layout_of<Format>>;

/// Shared memory serves scattered look-ups several times as fast as the cache.
template <std::size_t Format>
PACKMUL_DEVICE void copy_table(Table<Format>& shared) {
  if constexpr (constexpr int count = sizeof shared / 4; count > 1) {
    for (int i = thread_index(); i < count; i += thread_count())
      shared.words[i] = device_table<Format>.words[i];
    sync_block();
  }
}

/// The records that hold `Steps` steps from `first` on, in each of `Tiles` tiles.
template <Layout L, int Steps, int Tiles>
PACKMUL_DEVICE void prefetch_steps(const View& weight, int first_tile, unsigned first) {
  constexpr unsigned record_steps = geometry<L>.record_columns / step_columns;
  constexpr unsigned record_bytes = geometry<L>.record_bytes;
  if (first > weight.last_step || first % record_steps != 0) return;
  const unsigned last = first + Steps - 1 < weight.last_step ? first + Steps - 1 : weight.last_step;
  PACKMUL_UNROLLED
  for (int i = 0; i < Tiles; ++i) {
    prefetch(steps::record_at<L>(weight.tile(first_tile + i) + weight.records_at, first),
             ((last - first) / record_steps + 1) * record_bytes);
  }
}

/// Whether some of eight values lie beside the view and could be NaN or Inf, which zero activations
/// would not cancel. Other layouts share their scales with values inside.
template <Layout L>
PACKMUL_DEVICE bool must_mask(const View& weight, int column) {
  constexpr bool may_differ = holds_floats(L) || L.scale == Scale::Grouped;
  return may_differ && !(weight.holds(column) && weight.holds(column + 7));
}

/// Adds up the lanes that hold the same four rows, which are 4 apart.
PACKMUL_DEVICE float sum_over_steps(float sum) {
  PACKMUL_UNROLLED
  for (int lanes = 4; lanes < warp_lanes; lanes *= 2) sum += shuffle_xor(sum, lanes);
  return sum;
}

/// The warps of a block that share `pieces` of work, when there are so many blocks.
int warps_for(std::int64_t blocks, std::int64_t pieces, int most, Stream stream);

/// Calls `body.operator()<Index>()` for the index of a format.
template <class Body>
void with_format(std::size_t index, Body body) {
  [&]<std::size_t... Index>(std::index_sequence<Index...>) {
    ((index == Index ? body.template operator()<Index>() : void()), ...);
  }
  (std::make_index_sequence<format_count>{});
}

// Each has a file of its own.
void multiply_in_integers(std::size_t format, const Call& call, Stream stream);
void multiply_in_floats(std::size_t format, const Call& call, Stream stream);
void multiply_in_bfloats(std::size_t format, const Call& call, Stream stream);
void multiply_in_warpgroups(std::size_t format, const Call& call, Stream stream);
void multiply_sparse(const Call& call, Stream stream);

/// The scratch of the two products on tensor cores.
std::size_t piece_bytes(const View& weight, std::int64_t rows);
std::size_t warpgroup_scratch_bytes(std::size_t format, const View& weight, std::int64_t rows,
                                    int device);

struct Decoding {
  View weight;
  const std::int64_t* indices;
  const float* divisors;
  Matrix values;

  /// The row of the tiles that gives a row of the values.
  [[nodiscard]] PACKMUL_DEVICE int source_of(std::int64_t row) const {
    if (indices != nullptr) {
      row = load<std::int64_t>(indices + row);
      if (row < 0 || row >= weight.rows) {
        fail_on_index();
        row = 0;
      }
    }
    return weight.first_row + static_cast<int>(row);
  }

  PACKMUL_DEVICE void finish(std::int64_t row, int column, EightFloats eight) const {
    PACKMUL_UNROLLED
    for (int i = 0; i < 8; ++i) eight[i] *= weight.scale;
    divide(eight, divisors, weight.columns, column);
    write_eight(values, row, column, eight);
  }
};

void decode_dense(std::size_t format, const Decoding& decoding, Stream stream);
void decode_sparse(const Decoding& decoding, Stream stream);

}  // namespace packmul::cuda
