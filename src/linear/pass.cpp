// One pass over the weight in one arithmetic: prepares the rows, then shares out tasks.

#include "linear/pass.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <optional>
#include <vector>

#include "linear/cuts.hpp"
#include "linear/low_rank.hpp"
#include "linear/outliers.hpp"
#include "linear/sparse.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/memory.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "tiles/values.hpp"

namespace packmul {
namespace {

constexpr Rounding chunk_rounding{.group = span_columns, .shared_spans = chunk_spans};

/// What the calling thread keeps between calls.
struct Memory {
  Scratch spans;
  Scratch gains;
  Scratch steps;
  Scratch factors;
};

/// What each working thread keeps: a row while it prepares, a task's sums while it multiplies.
float* workspace(std::int64_t count) {
  thread_local Scratch scratch;
  return scratch.take<float>(count);
}

std::int64_t span_bytes(Arithmetic arithmetic) {
  if (arithmetic == Arithmetic::Int8) return sizeof(Int8Span);
  return span_columns *
         size_of(arithmetic == Arithmetic::Float32 ? DType::Float32 : DType::BFloat16);
}

class Pass {
 public:
  Pass(const Call& call, Arithmetic arithmetic, RowSet rows, RoundingNoise* noise)
      : call_(call),
        arithmetic_(arithmetic),
        rows_(rows),
        noise_(noise),
        method_(choose_sparse_method(call, arithmetic == Arithmetic::Int8, rows.count)),
        rounding_(method_ == SparseMethod::Chunks || method_ == SparseMethod::Groups
                      ? chunk_rounding
                      : call.rounding),
        columns_(call.steps * step_columns),
        spans_(divide_up(call.steps, span_steps)),
        row_bytes_(spans_ * span_bytes(arithmetic)),
        cuts_(call, rows.count, row_bytes_ + Projection::row_bytes(call)),
        outliers_(arithmetic == Arithmetic::Int8, columns_, cuts_.block_rows, cuts_.batch_rows),
        panels_(arithmetic == Arithmetic::Int8 && rounding_.same_code_chance > 0, cuts_, spans_),
        energies_(noise != nullptr, cuts_) {
    thread_local Memory memory;
    prepared_ = memory.spans.take<std::uint8_t>(cuts_.batch_rows * row_bytes_ +
                                                slack_spans * span_bytes(arithmetic));
    gains_ = memory.gains.take<float>(cuts_.batch_rows);
    steps_ = memory.steps.take<float>(cuts_.batch_rows);
    if (arithmetic == Arithmetic::Int8 && rounding_.same_code_chance > 0) {
      rounding_.same_code_chance =
          std::max(rounding_.same_code_chance, noise->profile().of_panels.shared);
    }
    if (call.options.input_scale)
      factors_ = inverse_scales(*call.options.input_scale, memory.factors.take<float>(columns_));
    if (method_ == SparseMethod::Chunks) chunks_.emplace(call, cuts_);
    if (method_ == SparseMethod::Groups) groups_.emplace(call, cuts_);
    if (call.low_rank == nullptr) return;
    low_rank_.emplace(call, arithmetic, cuts_.block_rows, cuts_.batch_rows);
    if (noise != nullptr) noise->set_adapter_noise(low_rank_->rounding_noise());
  }

  void run() {
    const Matrix& y = call_.y;
    if (y.column_stride == 1 && y.row_stride == y.columns)
      prefer_huge_pages(y.data, y.rows * y.columns * size_of(y.type));
    for (first_ = 0; first_ < rows_.count; first_ += cuts_.batch_rows) {
      count_ = std::min(cuts_.batch_rows, rows_.count - first_);
      panels_.clear_tasks();
      if (is_thin()) {
        run_whole_blocks();
      } else {
        prepare_batch();
        run_tasks();
      }
      panels_.add_to(noise_, first_, count_);
      energies_.add_to(noise_, first_, count_);
      if (low_rank_) low_rank_->add_noise(noise_, first_, count_);
    }
  }

 private:
  [[nodiscard]] std::int64_t blocks() const { return divide_up(count_, cuts_.block_rows); }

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

  void run_whole_blocks() const {
    parallel_for(call_.executor, blocks(), cuts_.groups * task_cycles(), [&](std::int64_t block) {
      const std::int64_t first = block * cuts_.block_rows;
      for (std::int64_t row = first; row < first + rows_in(block); ++row) prepare(row, widen(row));
      outliers_.collect_here(block, rows_in(block));
      for (std::int64_t group = 0; group < cuts_.groups; ++group) multiply(block, group);
    });
  }

  void prepare_batch() const {
    if (low_rank_) {
      low_rank_->projection().run(
          count_, [&](std::int64_t row) { return widen(row); },
          [&](std::int64_t row, float* values) {
            prepare(row, values);
            return stripped(row);
          });
    } else {
      parallel_for(call_.executor, count_, columns_ / 2 + 100,
                   [&](std::int64_t row) { prepare(row, widen(row)); });
    }
    outliers_.collect(count_, call_.executor);
    if (groups_) groups_->fill(prepared_, count_);
  }

  void run_tasks() const {
    const std::int64_t block_tasks = divide_up(cuts_.groups, cuts_.task_groups);
    const auto multiply_task = call_.transposed ? &Pass::multiply_transposed : &Pass::multiply;
    parallel_for(
        call_.executor, blocks() * block_tasks, task_cycles(),
        [&](std::int64_t task) {
          (this->*multiply_task)(task / block_tasks, task % block_tasks * cuts_.task_groups);
        },
        cuts_.longest_run);
  }

  [[nodiscard]] int rows_in(std::int64_t block) const {
    return static_cast<int>(std::min(cuts_.block_rows, count_ - block * cuts_.block_rows));
  }

  [[nodiscard]] std::uint8_t* spans_of(std::int64_t block) const {
    return prepared_ + block * cuts_.block_rows * row_bytes_;
  }

  [[nodiscard]] void* first_span(std::int64_t row) const {
    return spans_of(row / cuts_.block_rows) + row % cuts_.block_rows * span_bytes(arithmetic_);
  }

  [[nodiscard]] float* widen(std::int64_t row) const {
    float* values = workspace(columns_ + spans_ * tile_rows);
    std::fill_n(values, call_.columns_before, 0.0F);
    call_.kernels.widen(part_of_row(call_.x, rows_[first_ + row], 0, call_.x.columns),
                        values + call_.columns_before);
    std::fill_n(values + columns_ - call_.columns_after, call_.columns_after, 0.0F);
    if (factors_ != nullptr) call_.kernels.multiply_each(values, factors_, columns_);
    return values;
  }

  const float* inverse_scales(const ConstVector& scales, float* factors) const {
    std::fill_n(factors, columns_, 1.0F);
    call_.kernels.widen(scales, factors + call_.columns_before);
    std::transform(factors, factors + columns_, factors, [](float scale) { return 1 / scale; });
    return factors;
  }

  void prepare(std::int64_t row, float* values) const {
    const BackendKernels& kernels = call_.kernels;
    RowToPrepare job{values, call_.steps, first_span(row), rows_in(row / cuts_.block_rows)};
    if (method_ == SparseMethod::Floats)
      job = {values, call_.steps, prepared_ + row * row_bytes_, 1};
    if (arithmetic_ == Arithmetic::Int8) {
      gains_[row] = 1;
      if (row + 1 < count_ && call_.x.column_stride == 1) {
        job.upcoming = part_of_row(call_.x, rows_[first_ + row + 1], 0, 0).data;
        job.upcoming_bytes = static_cast<int>(span_columns * size_of(call_.x.type));
      }
      const Profile& profile = noise_->profile();
      const Dither dither{profile.dither.get(), profile.dither_peak, profile.span_norms.data()};
      RowNoise noise{};
      const int count = kernels.prepare_int8(job, rounding_, dither, profile.norms.data(),
                                             outliers_.place_for(row), outliers_.room(), noise);
      steps_[row] = noise.step;
      outliers_.set_count(row, count);
      if (count >= 0) noise_->note_int8(first_ + row, noise);
      const auto stride = static_cast<int>(job.span_stride);
      panels_.note_row(row, job.first_span, stride);
      if (chunks_) chunks_->fill(row, job.first_span, stride);
    } else {
      if (noise_ != nullptr) {
        const InputNorms norms = noise_->profile().norms.data();
        noise_->note_bfloats(first_ + row, kernels.round_row_at_random(values, norms, call_.steps));
      }
      gains_[row] = (arithmetic_ == Arithmetic::Float32 ? kernels.prepare_floats
                                                        : kernels.prepare_bfloats)(job);
      outliers_.set_count(row, 0);
      // In a dense product, NaN and Inf also show where they meet zeros.
      if (method_ == SparseMethod::Floats && !all_finite({values, values + columns_}))
        gains_[row] = NAN;
    }
  }

  [[nodiscard]] Stripped stripped(std::int64_t row) const {
    Stripped result{outliers_.of_row(row)};
    const auto* spans = static_cast<const Int8Span*>(first_span(row));
    const int stride = rows_in(row / cuts_.block_rows);
    for (std::int64_t span = 0; !result.outliers.empty() && span < spans_; ++span)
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
      // The next task's. Beside the weights, no hardware follows such slow streams.
      __builtin_prefetch(&all[std::min(first + 2 * tile_rows, std::ssize(all)) - 1]);
    }
    const std::int64_t room =
        (groups_ ? round_up(rows, tile_rows) : rows) * task_outputs + tile_rows;
    float* sums = workspace(room);
    call_.kernels.start_sums(offsets.data(), steps_ + block * cuts_.block_rows, rows, sums);
    std::fill(sums + rows * task_outputs, sums + room, 0.0F);
    return sums;
  }

  void multiply(std::int64_t block, std::int64_t group) const {
    const auto& [outliers, all_refused] = outliers_.block(block);
    if (all_refused) return;
    const TaskTiles tiles = cuts_.tiles_of(call_, group);
    for (int tile = 0; tile < tiles.count; ++tile) call_.prefetch_bias(tiles[tile]);
    Task task = call_.task(tiles, spans_of(block), rows_in(block), first_sums(block, tiles));
    task.panel_noise = panels_.of_task(block, group);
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
    if (method_ == SparseMethod::Floats)
      return call_.kernels.int8->multiply_sparse_floats(task, spans_ * span_columns);
    const std::int64_t chunk_bytes = chunk_spans * task.rows * span_bytes(arithmetic_);
    for (std::int64_t chunk = 0; chunk < chunks_of(task); ++chunk)
      dense_product()(expanded(chunk_of(call_, task, chunk, chunk_bytes)));
  }

  void multiply_transposed(std::int64_t block, std::int64_t first_group) const {
    const std::int64_t groups = std::min(cuts_.task_groups, cuts_.groups - first_group);
    const TransposedTask task =
        call_.transposed_task(first_group * task_steps, groups * task_steps, spans_of(block),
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

  /// Completes and stores the sums of a group's tiles.
  void store(float* sums, std::int64_t block, std::int64_t group, const TaskTiles& tiles) const {
    const std::int64_t first_row = block * cuts_.block_rows;
    const int rows = rows_in(block);
    std::array<float, task_outputs + tile_rows> bias{};
    std::array<BlockToFinish::Run, task_tiles> runs;
    int run_count = 0;
    for (int tile = 0; tile < tiles.count; tile += tiles.run()) {
      if (low_rank_) {
        low_rank_->add(sums + tile * tile_rows, tiles.run(),
                       tiles[tile] * tile_rows - call_.outputs_before, first_row, rows);
      }
      const OutputRange range = call_.outputs_of(tiles[tile], tiles.run());
      const int first = tile * tile_rows + range.skipped;
      call_.read_bias(range.begin, range.count, &bias[first]);
      runs[run_count++] = {first, range.count, range.begin};
    }
    call_.kernels.finish_block({.sums = sums,
                                .rows = rows,
                                .gains = gains_ + first_row,
                                .scale = low_rank_ ? 1 : call_.scale,
                                .bias = bias.data(),
                                .bias_stride = 0,
                                .runs = runs.data(),
                                .run_count = run_count,
                                .y = &call_.y,
                                .first_row = first_ + first_row,
                                .row_list = rows_.list,
                                .energies = energies_.of_task(block, group)});
  }

  const Call& call_;
  Arithmetic arithmetic_;
  RowSet rows_;
  RoundingNoise* noise_;
  SparseMethod method_;
  Rounding rounding_;
  std::int64_t columns_;
  std::int64_t spans_;
  std::int64_t row_bytes_;
  Cuts cuts_;
  BatchOutliers outliers_;
  PanelNoise panels_;
  TaskEnergies energies_;
  std::optional<Chunks> chunks_;
  std::optional<Groups> groups_;
  std::optional<LowRankTerm> low_rank_;
  std::uint8_t* prepared_;
  float* gains_;
  float* steps_;                    // of each row's dither
  const float* factors_ = nullptr;  // for each column

  // The present batch.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

}  // namespace

void run_pass(const Call& call, Arithmetic arithmetic, RowSet rows, RoundingNoise* noise) {
  Pass(call, arithmetic, rows, noise).run();
}

}  // namespace packmul
