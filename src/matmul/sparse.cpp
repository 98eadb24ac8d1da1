#include "matmul/sparse.hpp"

#include <algorithm>
#include <array>

#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "tiles/sparse_records.hpp"

namespace packmul {

SparseMethod choose_sparse_method(const Call& call, bool in_int8, std::int64_t rows,
                                  int chunk_rows) {
  if (!call.is_sparse) return SparseMethod::None;
  // Without fetching activations for each block, dense kernels do more in the same time.
  if (in_int8) {
    if (rows <= chunk_rows) return SparseMethod::Chunks;
    const bool amx_wins = call.kernels.use_amx && rows >= 128 && call.fill > 0.3;
    return amx_wins ? SparseMethod::Expanded : SparseMethod::Groups;
  }
  return rows >= 32 && call.fill > 0.5 ? SparseMethod::Expanded : SparseMethod::Floats;
}

std::int64_t chunks_of(const Task& task) { return divide_up(task.steps, chunk_steps); }

Task chunk_of(const Call& call, const Task& task, std::int64_t chunk,
              std::int64_t activation_bytes) {
  Task part = task;
  part.tiles += chunk * (call.is_sparse ? sizeof(SparseRecord) : dense_chunk_bytes);
  part.steps = std::min<std::int64_t>(chunk_steps, task.steps - chunk * chunk_steps);
  part.first_column = static_cast<std::int32_t>(chunk * chunk_columns);
  // A view's margins are shorter than a chunk.
  if (chunk > 0) part.columns_before = 0;
  if (chunk + 1 < chunks_of(task)) part.columns_after = 0;
  if (task.panel_noise != nullptr) part.panel_noise += chunk * chunk_spans;
  part.activations = static_cast<const std::uint8_t*>(task.activations) + chunk * activation_bytes;
  return part;
}

Task expanded(const Task& chunk, std::span<const int> quads) {
  // The spare line spreads the tiles over the cache's sets.
  constexpr std::size_t stride = dense_chunk_bytes + line_bytes;
  thread_local Scratch scratch;
  auto* lines = scratch.take<std::uint8_t>(task_tiles * stride);
  for (int tile = 0; tile < chunk.tile_count; ++tile) {
    const auto& record =
        *reinterpret_cast<const SparseRecord*>(chunk.tiles + tile * chunk.tile_stride);
    if (quads.empty()) {
      expand_sparse(record, static_cast<int>(chunk.steps) * step_columns, lines + tile * stride);
    } else {
      expand_sparse_quads(record, quads, lines + tile * stride);
    }
  }
  Task dense = chunk;
  dense.tiles = lines;
  dense.tile_stride = stride;
  return dense;
}

void add_sparse_outliers(const Call& call, const Task& task, std::span<const Outlier> outliers) {
  while (!outliers.empty()) {
    const std::int64_t chunk = outliers.front().column / chunk_columns;
    const auto end = std::ranges::partition_point(
        outliers, [=](const Outlier& it) { return it.column / chunk_columns == chunk; });
    // Picking out more quads than this takes longer than expanding all.
    std::array<int, 20> quads{};
    const std::int64_t count = end - outliers.begin();
    const std::size_t picked = count <= std::ssize(quads) ? count : 0;
    for (std::size_t i = 0; i < picked; ++i) quads[i] = outliers[i].column % chunk_columns / 4;
    call.format_kernels.add_outliers(
        expanded(chunk_of(call, task, chunk, 0), std::span(quads).first(picked)), outliers.data(),
        count);
    outliers = {end, outliers.end()};
  }
}

Chunks::Chunks(const Call& call, const Cuts& cuts)
    : call_(call), row_chunks_(divide_up(call.steps, chunk_steps)) {
  thread_local Scratch scratch;
  chunks_ = scratch.take<Int8Chunk>(cuts.batch_rows * row_chunks_);
}

void Chunks::fill(std::int64_t row, const void* first_span, int stride) const {
  const std::int64_t spans = divide_up(call_.steps, span_steps);
  for (std::int64_t chunk = 0; chunk < row_chunks_; ++chunk) {
    const std::int64_t first = chunk * chunk_spans;
    call_.kernels.int8->join_spans(
        static_cast<const Int8Span*>(first_span) + first * stride, stride,
        static_cast<int>(std::min<std::int64_t>(chunk_spans, spans - first)),
        chunks_[row * row_chunks_ + chunk]);
  }
}

void Chunks::multiply(Task task, std::int64_t first_row, std::int64_t first_chunk) const {
  task.activations = chunks_ + first_row * row_chunks_ + first_chunk;
  call_.kernels.int8->multiply_sparse_chunks(task, row_chunks_);
}

Groups::Groups(const Call& call, const Cuts& cuts)
    : call_(call),
      block_rows_(cuts.block_rows),
      block_groups_(divide_up(cuts.block_rows, group_rows)),
      chunks_(divide_up(call.steps, chunk_steps)),
      stride_(chunks_ * group_scale_bytes + call.steps * step_columns * group_rows) {
  thread_local Scratch scratch;
  const std::int64_t blocks = divide_up(cuts.batch_rows, block_rows_);
  bytes_ = scratch.take<std::uint8_t>(blocks * block_groups_ * stride_);
}

void Groups::fill(const void* spans, std::int64_t count) const {
  const std::int64_t block_spans = block_rows_ * divide_up(call_.steps, span_steps);
  const std::int64_t groups = divide_up(count, block_rows_) * block_groups_;
  const std::int64_t cycles = std::min<std::int64_t>(count, group_rows) * chunk_quads / 4;
  parallel_for(call_.executor, groups * chunks_, cycles, [&](std::int64_t item) {
    const std::int64_t group = item / chunks_;
    const std::int64_t block = group / block_groups_;
    const auto rows = static_cast<int>(std::min(block_rows_, count - block * block_rows_));
    const auto first = static_cast<int>(group % block_groups_ * group_rows);
    if (first >= rows) return;
    call_.kernels.int8->interleave(
        static_cast<const Int8Span*>(spans) + block * block_spans + first, rows,
        std::min(group_rows, rows - first), call_.steps, item % chunks_, bytes_ + group * stride_);
  });
}

void Groups::multiply(Task task, std::int64_t block, bool in_ints) const {
  task.activations = bytes_ + block * block_groups_ * stride_;
  call_.kernels.int8->multiply_sparse_groups(task, stride_, in_ints);
}

}  // namespace packmul
