// `prepare_floats` scales a very large or very small row, and with it the row's projection. The
// pass scales it alike, or refuses it to int8, so the two products can share their sums.

#include "linear/low_rank.hpp"

#include <algorithm>
#include <array>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

/// So many rows are projected together: what AMX takes at once, and what the second cache holds.
constexpr std::int64_t most_group_rows = 32;
/// Up to this many rows, transposing the factors into panels costs more than it saves.
constexpr int most_direct_rows = 16;
static_assert(few_rows <= most_direct_rows && most_direct_rows <= most_group_rows);

using TileValues = std::array<float, tile_rows * span_columns>;

/// What the calling thread keeps between calls.
struct Memory {
  Scratch gains;
  Scratch down_panels;
  Scratch projected;
};

ConstMatrix transposed(const ConstMatrix& matrix) {
  return {matrix.data, matrix.columns,       matrix.rows,
          matrix.type, matrix.column_stride, matrix.row_stride};
}

/// A tile of the matrix, with zeros beyond its edges. It lies in `copy` if it cannot stay in place.
DenseTile tile_of(const BackendKernels& kernels, const ConstMatrix& matrix, std::int64_t first_row,
                  std::int64_t first_column, int columns, TileValues& copy) {
  const std::int64_t begin = std::max<std::int64_t>(first_column, 0);
  const std::int64_t count = std::min(first_column + columns, matrix.columns) - begin;
  if (matrix.type == DType::Float32 && matrix.column_stride == 1 && count == columns &&
      first_row >= 0 && first_row + tile_rows <= matrix.rows) {
    const void* values = part_of_row(matrix, first_row, begin, count).data;
    return {static_cast<const float*>(values), matrix.row_stride, columns};
  }
  std::fill_n(copy.data(), tile_rows * columns, 0.0F);
  const std::int64_t end_row = count > 0 ? std::min(first_row + tile_rows, matrix.rows) : 0;
  for (std::int64_t row = std::max<std::int64_t>(first_row, 0); row < end_row; ++row) {
    kernels.widen(part_of_row(matrix, row, begin, count),
                  copy.data() + (row - first_row) * columns + (begin - first_column));
  }
  return {copy.data(), columns, columns};
}

bool may_use_bfloats(const Call& call) {
  return call.options.precision == Precision::Fast && call.kernels.prepare_bfloats != nullptr;
}

}  // namespace

LowRankTerm::LowRankTerm(const Call& call, std::int64_t block_rows, std::int64_t batch_rows)
    : call_(call),
      down_(call.transposed ? transposed(call.low_rank->up) : call.low_rank->down),
      up_(call.transposed ? transposed(call.low_rank->down) : call.low_rank->up),
      block_rows_(block_rows),
      batch_rows_(batch_rows),
      spans_(divide_up(call.steps, span_steps)),
      uses_panels_(block_rows > most_direct_rows),
      type_(uses_panels_ && may_use_bfloats(call) ? DType::BFloat16 : DType::Float32),
      panel_kernels_(type_ == DType::Float32 ? call.kernels.float_panels
                                             : call.kernels.bfloat_panels),
      rank_(round_up(down_.rows, line_bytes / size_of(type_))) {
  thread_local Memory memory;
  gains_ = memory.gains.take<float>(rank_);
  call.kernels.widen(call.low_rank->gains, gains_);
  std::fill(gains_ + down_.rows, gains_ + rank_, 0.0F);
  projected_ = memory.projected.take<std::uint8_t>((batch_rows + slack_spans) * row_bytes(call));
  if (!uses_panels_) return;
  down_panels_ = memory.down_panels.take<std::uint8_t>(round_up(rank_, task_outputs) * spans_ *
                                                       span_columns * size_of(type_));
  pack_down();
}

std::int64_t LowRankTerm::row_bytes(const Call& call) {
  if (call.low_rank == nullptr) return 0;
  return round_up(call.low_rank->gains.size, task_outputs) * size_of(DType::Float32);
}

int LowRankTerm::columns_in(std::int64_t span) const {
  return static_cast<int>(std::min<std::int64_t>(span_steps, call_.steps - span * span_steps)) *
         step_columns;
}

std::uint8_t* LowRankTerm::panels_at(std::int64_t first_tile, std::int64_t span) const {
  const std::int64_t index = first_tile / task_tiles * spans_ + span;
  return down_panels_ + index * task_outputs * span_columns * size_of(type_);
}

std::uint8_t* LowRankTerm::projected_at(std::int64_t row, std::int64_t rank) const {
  const std::int64_t index = (rank / task_outputs * batch_rows_ + row) * task_outputs;
  return projected_ + (index + rank % task_outputs) * size_of(type_);
}

void LowRankTerm::pack_down() const {
  constexpr std::int64_t tile_cycles = tile_rows * span_columns / 2;
  const std::int64_t tiles = round_up(rank_ / tile_rows, 2);
  parallel_for(call_.executor, tiles * spans_, tile_cycles, [&](std::int64_t item) {
    const std::int64_t tile = item / spans_;
    const std::int64_t span = item % spans_;
    TileValues copy;
    panel_kernels_.down.pack(
        tile_of(call_.kernels, down_, tile * tile_rows, span * span_columns - call_.columns_before,
                columns_in(span), copy),
        static_cast<int>(tile % task_tiles), panels_at(tile, span));
  });
}

void LowRankTerm::project(std::int64_t count, const WidenRow& widen,
                          const PrepareRow& prepare) const {
  // Threads share many rows by groups, and few by parts of the rank. Neither changes a result.
  const std::int64_t threads = std::max(1, call_.executor.threads());
  const std::int64_t tiles = rank_ / tile_rows;
  const std::int64_t group_rows =
      uses_panels_ ? std::min({most_group_rows, block_rows_, divide_up(count, threads)})
                   : block_rows_;
  const std::int64_t parts = uses_panels_ ? 1 : std::min(tiles, threads);
  const std::int64_t cycles = (group_rows + 2) * call_.steps * (16 + 2 * rank_ / parts);
  const std::int64_t span_bytes = span_columns * size_of(type_);
  const auto copy_row =
      type_ == DType::Float32 ? call_.kernels.prepare_floats : call_.kernels.prepare_bfloats;

  parallel_for(call_.executor, divide_up(count, group_rows) * parts, cycles, [&](std::int64_t job) {
    const std::int64_t first_row = job / parts * group_rows;
    const std::int64_t part = job % parts;
    const auto rows = static_cast<int>(std::min(group_rows, count - first_row));
    thread_local Scratch scratch;
    auto* spans = scratch.take<std::uint8_t>((rows * spans_ + slack_spans) * span_bytes);
    for (int row = 0; row < rows; ++row) {
      float* values = widen(first_row + row);
      copy_row({values, call_.steps, spans + row * span_bytes, rows});
      if (row % parts == part) prepare(first_row + row, values);
    }
    const std::int64_t end = tiles * (part + 1) / parts;
    const std::int64_t at_once = uses_panels_ ? task_tiles : 1;
    for (std::int64_t tile = tiles * part / parts; tile < end; tile += at_once)
      project_tiles(spans, first_row, rows, tile, static_cast<int>(std::min(at_once, end - tile)));
  });
}

void LowRankTerm::project_tiles(const std::uint8_t* spans, std::int64_t first_row, int rows,
                                std::int64_t first_tile, int tiles) const {
  const BackendKernels& kernels = call_.kernels;
  const std::int64_t first_rank = first_tile * tile_rows;
  alignas(line_bytes) std::array<float, most_group_rows * task_outputs> sums;
  std::fill_n(sums.data(), rows * task_outputs, 0.0F);
  for (std::int64_t span = 0; span < spans_; ++span) {
    const void* x = spans + span * rows * span_columns * size_of(type_);
    if (uses_panels_) {
      panel_kernels_.down.multiply({panels_at(first_tile, span), tiles, columns_in(span), x, rows,
                                    sums.data(), call_.kernels.use_amx});
    } else {
      TileValues copy;
      kernels.add_dots(tile_of(kernels, down_, first_rank,
                               span * span_columns - call_.columns_before, columns_in(span), copy),
                       static_cast<const float*>(x), span_columns, rows, sums.data());
    }
  }
  static constexpr std::array<float, task_outputs> no_bias{};
  for (int row = 0; row < rows; ++row) {
    float* values = sums.data() + row * task_outputs;
    for (int i = 0; i < tiles * tile_rows; ++i) values[i] *= gains_[first_rank + i];
    kernels.finish(values, 1, no_bias.data(),
                   {projected_at(first_row + row, first_rank), tiles * tile_rows, type_, 1});
  }
}

void LowRankTerm::add(float* sums, int tiles, std::int64_t origin, std::int64_t first_row,
                      int rows) const {
  const float scale = call_.scale;
  for (int row = 0; scale != 1 && row < rows; ++row) {
    for (int i = 0; i < tiles * tile_rows; ++i) sums[row * task_outputs + i] *= scale;
  }
  if (uses_panels_) tiles += tiles % 2;
  alignas(line_bytes) std::array<std::uint8_t, task_outputs * task_outputs * sizeof(float)> panels;
  TileValues copy;
  for (std::int64_t rank = 0; rank < rank_; rank += task_outputs) {
    const auto columns = static_cast<int>(std::min<std::int64_t>(task_outputs, rank_ - rank));
    const void* x = projected_at(first_row, rank);
    for (int tile = 0; tile < tiles; ++tile) {
      const DenseTile values =
          tile_of(call_.kernels, up_, origin + tile * tile_rows, rank, columns, copy);
      if (uses_panels_) {
        panel_kernels_.up.pack(values, tile, panels.data());
      } else {
        call_.kernels.add_dots(values, static_cast<const float*>(x), task_outputs, rows,
                               sums + tile * tile_rows);
      }
    }
    if (uses_panels_)
      panel_kernels_.up.multiply(
          {panels.data(), tiles, columns, x, rows, sums, call_.kernels.use_amx});
  }
}

}  // namespace packmul
