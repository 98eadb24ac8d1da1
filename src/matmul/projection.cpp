// `prepare_floats` scales a very large or very small row, and with it the row's projection. The
// pass scales it alike, or refuses it to int8, so the term and the weight can share their sums.

#include "matmul/projection.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

using Method = Factors::Method;

/// So many rows are projected together: what AMX takes at once, and what the second cache holds.
constexpr std::int64_t most_group_rows = 32;
static_assert(most_dot_rows <= most_group_rows);

/// What the calling thread keeps between calls.
struct Memory {
  Scratch panels;
  Scratch values;
  Scratch scales;
};

/// int16 has room for most outliers. The few that it has not are multiplied in float.
bool is_giant(const Outlier& outlier, const Stripped& row) {
  return std::abs(outlier.value) > 16 * row.reach;
}

}  // namespace

struct Projection::Group {
  std::int64_t first_row;
  int rows;
  std::uint8_t* spans;  // [span][row]
  float* scales;        // [span][row]
  std::array<Stripped, most_group_rows> stripped{};
};

Projection::Projection(const Call& call, const Factors& factors, const float* gains,
                       std::int64_t block_rows, std::int64_t batch_rows)
    : call_(call),
      factors_(factors),
      gains_(gains),
      block_rows_(block_rows),
      batch_rows_(batch_rows),
      spans_(divide_up(call.steps, span_steps)),
      span_bytes_(span_columns * factors.value_bytes) {
  thread_local Memory memory;
  const std::int64_t rank_spans = divide_up(factors.rank, task_outputs);
  values_ = memory.values.take<std::uint8_t>((batch_rows + slack_spans) * row_bytes(call));
  scales_ = memory.scales.take<float>(rank_spans * batch_rows);
  if (!factors.uses_panels()) return;
  panels_ =
      memory.panels.take<std::uint8_t>(rank_spans * spans_ * factors.panel_bytes(span_columns));
  pack_down();
}

std::int64_t Projection::row_bytes(const Call& call) {
  if (call.low_rank == nullptr) return 0;
  return round_up(call.low_rank->gains.size, task_outputs) * size_of(DType::Float32);
}

std::uint8_t* Projection::values_at(std::int64_t row, std::int64_t rank) const {
  const std::int64_t index = (rank / task_outputs * batch_rows_ + row) * task_outputs;
  return values_ + (index + rank % task_outputs) * factors_.value_bytes;
}

float* Projection::scales_at(std::int64_t row, std::int64_t rank) const {
  return scales_ + rank / task_outputs * batch_rows_ + row;
}

int Projection::columns_in(std::int64_t span) const {
  return static_cast<int>(std::min<std::int64_t>(span_steps, call_.steps - span * span_steps)) *
         step_columns;
}

std::uint8_t* Projection::panels_at(std::int64_t first_tile, std::int64_t span) const {
  return panels_ + (first_tile / task_tiles * spans_ + span) * factors_.panel_bytes(span_columns);
}

void Projection::pack_down() const {
  constexpr std::int64_t tile_cycles = tile_rows * span_columns;
  const std::int64_t tiles = round_up(factors_.rank / tile_rows, 2);
  parallel_for(call_.executor, tiles * spans_, tile_cycles, [&](std::int64_t item) {
    const std::int64_t tile = item / spans_;
    const std::int64_t span = item % spans_;
    TileValues copy;
    DenseTile values = tile_of(call_.kernels, factors_.down, tile * tile_rows,
                               span * span_columns - call_.columns_before, columns_in(span), copy);
    if (factors_.method == Method::BFloats) {
      for (int row = 0; values.values != copy.data() && row < tile_rows; ++row) {
        std::copy_n(values.values + row * values.row_stride, values.columns,
                    &copy[row * values.columns]);
      }
      values = {copy.data(), values.columns, values.columns};
      // The first chances are those of the rows.
      call_.kernels.round_at_random(copy.data(), tile_rows * values.columns,
                                    (spans_ + item) * std::ssize(copy));
    }
    factors_.kernels.down.pack(values, static_cast<int>(tile % task_tiles), panels_at(tile, span));
  });
}

void Projection::run(std::int64_t count, const WidenRow& widen, const PrepareRow& prepare) const {
  // Threads share many rows by groups, and few by parts of the rank. Neither changes a result.
  const std::int64_t threads = std::max(1, call_.executor.threads());
  const std::int64_t tiles = factors_.rank / tile_rows;
  const bool uses_panels = factors_.uses_panels();
  const std::int64_t group_rows =
      uses_panels ? std::min({most_group_rows, block_rows_, divide_up(count, threads)})
                  : block_rows_;
  const std::int64_t parts = uses_panels ? 1 : std::min(tiles, threads);
  const std::int64_t at_once = uses_panels ? task_tiles : 1;
  const std::int64_t cycles = (group_rows + 2) * call_.steps * (16 + 2 * factors_.rank / parts);

  parallel_for(call_.executor, divide_up(count, group_rows) * parts, cycles, [&](std::int64_t job) {
    const std::int64_t first_row = job / parts * group_rows;
    const std::int64_t part = job % parts;
    const auto rows = static_cast<int>(std::min(group_rows, count - first_row));
    thread_local Scratch spans;
    thread_local Scratch scales;
    Group group{first_row, rows,
                spans.take<std::uint8_t>((rows * spans_ + slack_spans) * span_bytes_),
                scales.take<float>(rows * spans_)};
    for (int row = 0; row < rows; ++row) {
      float* values = widen(first_row + row);
      if (factors_.method == Method::Shorts || factors_.method == Method::BFloats) {
        group.stripped[row] = prepare(first_row + row, values);
        round_row(group, row, values);
      } else {
        call_.kernels.prepare_floats({values, call_.steps, group.spans + row * span_bytes_, rows});
        if (row % parts == part) prepare(first_row + row, values);
      }
    }
    const std::int64_t end = tiles * (part + 1) / parts;
    for (std::int64_t tile = tiles * part / parts; tile < end; tile += at_once)
      project(group, tile, static_cast<int>(std::min(at_once, end - tile)));
  });
}

void Projection::round_row(Group& group, int row, float* values) const {
  if (factors_.method == Method::BFloats) {
    for (const Outlier& outlier : std::exchange(group.stripped[row], {}).outliers)
      values[outlier.column] = outlier.value;
    call_.kernels.round_at_random(values, call_.steps * step_columns, 0);
    call_.kernels.prepare_bfloats(
        {values, call_.steps, group.spans + row * span_bytes_, group.rows});
    return;
  }
  for (const Outlier& outlier : group.stripped[row].outliers) {
    if (!is_giant(outlier, group.stripped[row])) values[outlier.column] = outlier.value;
  }
  for (std::int64_t span = 0; span < spans_; ++span) {
    const std::int64_t index = span * group.rows + row;
    group.scales[index] = call_.kernels.round_to_shorts(
        values + span * span_columns, columns_in(span), group.spans + index * span_bytes_);
  }
}

void Projection::add_giants(const Stripped& row, std::int64_t first_rank, int ranks,
                            float* sums) const {
  const ConstMatrix columns = transposed(factors_.down);
  const std::int64_t count = std::min<std::int64_t>(ranks, columns.columns - first_rank);
  for (const Outlier& outlier : row.outliers) {
    if (!is_giant(outlier, row)) continue;
    std::array<float, task_outputs> weights;
    call_.kernels.widen(
        part_of_row(columns, outlier.column - call_.columns_before, first_rank, count),
        weights.data());
    for (int i = 0; i < count; ++i) sums[i] += outlier.value * weights[i];
  }
}

void Projection::project(const Group& group, std::int64_t first_tile, int tiles) const {
  const BackendKernels& kernels = call_.kernels;
  const std::int64_t first_rank = first_tile * tile_rows;
  alignas(line_bytes) std::array<float, most_group_rows * task_outputs> sums;
  std::fill_n(sums.data(), group.rows * task_outputs, 0.0F);
  for (std::int64_t span = 0; span < spans_; ++span) {
    const void* x = group.spans + span * group.rows * span_bytes_;
    if (factors_.uses_panels()) {
      factors_.kernels.down.multiply({panels_at(first_tile, span), tiles, columns_in(span), x,
                                      group.rows, sums.data(), kernels.use_amx,
                                      group.scales + span * group.rows});
    } else {
      TileValues copy;
      kernels.add_dots(tile_of(kernels, factors_.down, first_rank,
                               span * span_columns - call_.columns_before, columns_in(span), copy),
                       static_cast<const float*>(x), span_columns, group.rows, sums.data());
    }
  }

  static constexpr std::array<float, task_outputs> no_bias{};
  const int ranks = tiles * tile_rows;
  const DType type = factors_.method == Method::BFloats ? DType::BFloat16 : DType::Float32;
  for (int row = 0; row < group.rows; ++row) {
    float* values = sums.data() + row * task_outputs;
    add_giants(group.stripped[row], first_rank, ranks, values);
    for (int i = 0; i < ranks; ++i) values[i] *= gains_[first_rank + i];
    void* target = values_at(group.first_row + row, first_rank);
    if (factors_.method == Method::Shorts) {
      *scales_at(group.first_row + row, first_rank) =
          kernels.round_to_shorts(values, ranks, target);
    } else {
      kernels.finish(values, 1, no_bias.data(), {target, ranks, type, 1});
    }
  }
}

}  // namespace packmul
