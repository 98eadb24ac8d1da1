// One pass over the weight in one arithmetic: prepares the rows, then shares out tasks, which
// each multiply and run their epilogue.

#include "matmul/pass.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <vector>

#include "matmul/cuts.hpp"
#include "matmul/epilogue.hpp"
#include "matmul/low_rank.hpp"
#include "matmul/sparse.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"

namespace packmul {
namespace {

Cuts cuts_for(const Call& call, const RowForm& form, std::int64_t rows, const PreparedRows* ready) {
  Cuts cuts(call, rows, form.row_bytes + Projection::row_bytes(call));
  if (ready != nullptr) {
    cuts.block_rows = ready->block_rows;
    cuts.batch_rows = rows;
  }
  return cuts;
}

PreparedRows room_for(const RowForm& form, const Cuts& cuts) {
  thread_local Scratch scratch;
  return {form, cuts, scratch.take<std::uint8_t>(PreparedRows::size(form, cuts))};
}

class Pass {
 public:
  Pass(const Call& call, const RowForm& form, RowSet rows, RoundingNoise* noise,
       const PreparedRows* ready)
      : call_(call),
        arithmetic_(form.arithmetic),
        rows_(rows),
        noise_(noise),
        cuts_(cuts_for(call, form, rows.count, ready)),
        batch_(ready != nullptr ? *ready : room_for(form, cuts_)),
        panels_(arithmetic_ == Arithmetic::Int8 && form.rounding.same_code_chance > 0, cuts_,
                form.spans),
        energies_(noise != nullptr, cuts_) {
    if (ready == nullptr)
      preparer_.emplace(call, rows, cuts_, batch_, std::span(&noise_, noise != nullptr ? 1 : 0));
    if (form.method == SparseMethod::Chunks) chunks_.emplace(call, cuts_);
    if (form.method == SparseMethod::Groups) groups_.emplace(call, cuts_);
    if (call.low_rank == nullptr) return;
    low_rank_.emplace(call, arithmetic_, cuts_.block_rows, cuts_.batch_rows);
    if (noise != nullptr) noise->set_adapter_noise(low_rank_->rounding_noise());
  }

  void run() {
    const Matrix& y = call_.y;
    if (y.column_stride == 1 && y.row_stride == y.columns)
      prefer_huge_pages(y.data, y.rows * y.columns * size_of(y.type));
    for (first_ = 0; first_ < rows_.count; first_ += cuts_.batch_rows) {
      const std::int64_t count = std::min(cuts_.batch_rows, rows_.count - first_);
      panels_.clear_tasks();
      if (preparer_) {
        preparer_->start_batch(first_, count);
        prepare_and_multiply(*preparer_);
      } else {
        for (std::int64_t row = 0; row < count; ++row) note_prepared(row);
        run_tasks();
      }
      panels_.add_to(noise_, first_, count);
      energies_.add_to(noise_, first_, count);
      if (low_rank_) low_rank_->add_noise(noise_, first_, count);
    }
  }

 private:
  /// Roughly, to judge whether a job is worth threads.
  [[nodiscard]] std::int64_t task_cycles() const {
    const std::int64_t step_cycles =
        (arithmetic_ == Arithmetic::Int8 ? 8 : 32) * (cuts_.block_rows + 2);
    return cuts_.task_groups * task_tiles * step_cycles * (call_.steps + 1);
  }

  /// With so few outputs, handing prepared rows to another core takes as long as multiplying them.
  [[nodiscard]] bool is_thin() const {
    const bool is_plain = !low_rank_ && !call_.is_sparse && !call_.transposed;
    return is_plain && cuts_.groups <= 4 && blocks() >= 2 * call_.executor.threads();
  }

  void prepare_and_multiply(const Preparer& preparer) const {
    if (is_thin()) return run_whole_blocks(preparer);
    if (low_rank_) {
      low_rank_->projection().run(
          batch_.count, [&](std::int64_t row) { return preparer.widen(row); },
          [&](std::int64_t row, float* values) {
            prepare(preparer, row, values);
            return stripped(row, preparer.outliers().of_row(row));
          });
    } else {
      parallel_for(call_.executor, batch_.count, preparer.row_cycles(),
                   [&](std::int64_t row) { prepare(preparer, row, preparer.widen(row)); });
    }
    preparer.outliers().collect(batch_.count, call_.executor);
    if (groups_) groups_->fill(batch_.spans, batch_.count);
    run_tasks();
  }

  void run_whole_blocks(const Preparer& preparer) const {
    parallel_for(call_.executor, blocks(), cuts_.groups * task_cycles(), [&](std::int64_t block) {
      const std::int64_t first = block * cuts_.block_rows;
      for (std::int64_t row = first; row < first + rows_in(block); ++row)
        prepare(preparer, row, preparer.widen(row));
      preparer.outliers().collect_here(block, rows_in(block));
      for (std::int64_t group = 0; group < cuts_.groups; ++group) multiply(block, group);
    });
  }

  void run_tasks() const {
    const std::int64_t block_tasks = divide_up(cuts_.groups, cuts_.task_groups);
    const auto multiply_task = call_.transposed ? &Pass::multiply_transposed : &Pass::multiply;
    const auto run_task = [&](std::int64_t task) {
      (this->*multiply_task)(task / block_tasks, task % block_tasks * cuts_.task_groups);
    };
    const std::int64_t tasks = blocks() * block_tasks;
    if (cuts_.block_rows <= batch_invariant_rows && !call_.is_sparse)
      return parallel_for_streams(call_.executor, tasks, task_cycles(), run_task);
    parallel_for(call_.executor, tasks, task_cycles(), run_task, cuts_.longest_run);
  }

  [[nodiscard]] std::int64_t blocks() const { return batch_.blocks(); }
  [[nodiscard]] int rows_in(std::int64_t block) const { return batch_.rows_in(block); }

  void prepare(const Preparer& preparer, std::int64_t row, float* values) const {
    preparer.prepare(row, values);
    note_prepared(row);
  }

  void note_prepared(std::int64_t row) const {
    if (arithmetic_ != Arithmetic::Int8) return;
    panels_.note_row(row, batch_.first_span(row), batch_.span_stride(row));
    if (chunks_) chunks_->fill(row, batch_.first_span(row), batch_.span_stride(row));
  }

  [[nodiscard]] Stripped stripped(std::int64_t row, std::span<const Outlier> outliers) const {
    Stripped result{outliers};
    const auto* spans = static_cast<const Int8Span*>(batch_.first_span(row));
    const int stride = batch_.span_stride(row);
    for (std::int64_t span = 0; !outliers.empty() && span < batch_.form.spans; ++span)
      result.reach = std::max(result.reach, 127 * spans[span * stride].scale);
    return result;
  }

  static float* cleared_sums(std::int64_t groups, int rows) {
    const std::int64_t count = groups * rows * task_outputs + tile_rows;
    float* sums = workspace(count);
    std::fill_n(sums, count, 0.0F);
    return sums;
  }

  /// In 8 bits they start at minus the product of the dither.
  [[nodiscard]] float* first_sums(std::int64_t block, const TaskTiles& tiles) const {
    const int rows = rows_in(block);
    if (arithmetic_ != Arithmetic::Int8) return cleared_sums(1, rows);
    std::array<float, task_outputs> offsets{};
    const std::vector<float>& all = noise_->profile().dither_offsets;
    for (int tile = 0; tile < tiles.count; ++tile) {
      const std::int64_t first = tiles[tile] * tile_rows;
      std::memcpy(&offsets[tile * tile_rows], &all[first], line_bytes);
      // A later task's. Beside the weights, no hardware follows such slow streams.
      const std::int64_t end = first + (2 * tiles.run() + 1) * tile_rows;
      __builtin_prefetch(&all[std::min(end, std::ssize(all)) - 1]);
    }
    const std::int64_t room =
        (groups_ ? round_up(rows, tile_rows) : rows) * task_outputs + tile_rows;
    float* sums = workspace(room);
    call_.kernels.start_sums(offsets.data(), batch_.steps + block * cuts_.block_rows, rows, sums);
    std::fill(sums + rows * task_outputs, sums + room, 0.0F);
    return sums;
  }

  /// A miss there would wait behind the weights, and hold up the next task's stream meanwhile.
  void prefetch_for_epilogue(std::int64_t block, std::int64_t group, const TaskTiles& tiles) const {
    __builtin_prefetch(energies_.of_task(block, group), 1);
    const int rows = cuts_.block_rows <= batch_invariant_rows ? rows_in(block) : 0;
    for (int tile = 0; tile < tiles.count; ++tile) {
      const OutputRange range = call_.outputs_of(tiles[tile], 1);
      const std::int64_t last = range.begin + range.count - 1;
      if (const auto& bias = call_.options.bias) __builtin_prefetch(part_of(*bias, last, 1).data);
      for (int row = 0; row < rows; ++row)
        __builtin_prefetch(address_of(call_.y, rows_[first_ + row], last), 1);
    }
  }

  void multiply(std::int64_t block, std::int64_t group) const {
    const auto& [outliers, all_refused] = batch_.outliers[block];
    if (all_refused) return;
    const TaskTiles tiles = cuts_.tiles_of(call_, group);
    prefetch_for_epilogue(block, group, tiles);
    Task task = call_.task(tiles, batch_.spans_of(block), rows_in(block), first_sums(block, tiles));
    task.panel_noise = panels_.of_task(block, group);
    if (const Matrix& y = call_.y;
        y.type == DType::Float32 && y.column_stride == 1 && rows_.list == nullptr) {
      task.outputs = static_cast<const float*>(
          address_of(y, first_ + block * cuts_.block_rows, call_.outputs_of(tiles.first, 1).begin));
      task.output_stride = y.row_stride;
    }
    if (call_.is_sparse) {
      multiply_sparse(task, block);
      add_sparse_outliers(call_, task, outliers);
    } else {
      dense_product()(task);
      if (!outliers.empty())
        call_.format_kernels.add_outliers(task, outliers.data(), std::ssize(outliers));
    }
    for (int tile = 0; call_.has_row_scales && tile < tiles.count; ++tile) {
      call_.kernels.int8->scale_tile(task.sums + tile * tile_rows, task.rows,
                                     call_.head(tiles[tile]).scales);
    }
    store(task.sums, block, group, tiles);
  }

  [[nodiscard]] Product dense_product() const {
    const FormatKernels& kernels = call_.format_kernels;
    if (arithmetic_ == Arithmetic::Int8) return kernels.multiply_int8;
    return arithmetic_ == Arithmetic::Float32 ? kernels.multiply_floats : kernels.multiply_bfloats;
  }

  void multiply_sparse(const Task& task, std::int64_t block) const {
    if (groups_) return groups_->multiply(task, block, false);
    if (chunks_) return chunks_->multiply(task, block * cuts_.block_rows);
    if (batch_.form.method == SparseMethod::Floats)
      return call_.kernels.int8->multiply_sparse_floats(task, batch_.form.spans * span_columns);
    const std::int64_t chunk_bytes = chunk_spans * task.rows * batch_.form.span_bytes;
    for (std::int64_t chunk = 0; chunk < chunks_of(task); ++chunk)
      dense_product()(expanded(chunk_of(call_, task, chunk, chunk_bytes)));
  }

  void multiply_transposed(std::int64_t block, std::int64_t first_group) const {
    const std::int64_t groups = std::min(cuts_.task_groups, cuts_.groups - first_group);
    const TransposedTask task =
        call_.transposed_task(first_group * task_steps, groups * task_steps, batch_.spans_of(block),
                              rows_in(block), cleared_sums(groups, rows_in(block)));
    if (arithmetic_ == Arithmetic::BFloat16) {
      call_.kernels.bfloat_panels.multiply_transposed(task);
    } else if (cuts_.block_rows > batch_invariant_rows) {
      call_.kernels.float_panels.multiply_transposed(task);
    } else {
      call_.kernels.multiply_few_transposed(task);
    }
    for (std::int64_t i = 0; i < groups; ++i) {
      const std::int64_t first = (first_group + i) * task_tiles;
      const auto count =
          static_cast<int>(std::min<std::int64_t>(task_tiles, call_.tile_count - first));
      store(task.sums + i * task.rows * task_outputs, block, first_group + i, {first, 1, count});
    }
  }

  void store(float* sums, std::int64_t block, std::int64_t group, const TaskTiles& tiles) const {
    const std::int64_t first_row = block * cuts_.block_rows;
    run_epilogue(call_, low_rank_ ? &*low_rank_ : nullptr,
                 {.sums = sums,
                  .tiles = tiles,
                  .rows = rows_in(block),
                  .gains = batch_.gains + first_row,
                  .first_row = first_row,
                  .first_of_batch = first_,
                  .pass_rows = rows_,
                  .energies = energies_.of_task(block, group)});
  }

  const Call& call_;
  Arithmetic arithmetic_;
  RowSet rows_;
  RoundingNoise* noise_;
  Cuts cuts_;
  PreparedRows batch_;
  std::int64_t first_ = 0;  // of the present batch
  PanelNoise panels_;
  TaskEnergies energies_;
  std::optional<Preparer> preparer_;  // unless the rows came ready
  std::optional<Chunks> chunks_;
  std::optional<Groups> groups_;
  std::optional<LowRankTerm> low_rank_;
};

}  // namespace

void run_pass(const Call& call, Arithmetic arithmetic, RowSet rows, RoundingNoise* noise,
              const PreparedRows* ready) {
  const RowForm form(call, arithmetic, rows.count, noise != nullptr ? &noise->profile() : nullptr);
  Pass(call, form, rows, noise, ready).run();
}

}  // namespace packmul
