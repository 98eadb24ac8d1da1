// The product with uint8. It runs the kernels of the float product on codes less 128, a chunk at a
// time: that keeps their float32 sums exact. The zero point joins at the end.

#include "packmul/uint8_linear.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "matmul/sparse.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/message.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "weight/additions.hpp"

namespace packmul {
namespace {

/// So many chunks of products of any codes fit int32.
constexpr std::int64_t int_chunks = 64;
/// With no outliers to add, groups win from fewer rows than in `linear`.
constexpr int chunk_rows = 2;

template <class Byte>
void check_quantization(const char* what, const QuantizedMatrix<Byte>& matrix) {
  if (!std::isfinite(matrix.scale) || matrix.scale <= 0)
    fail("uint8_linear: the ", what, " scale must be finite and above 0, not ", matrix.scale, ".");
  if (matrix.zero_point < 0 || matrix.zero_point > 255)
    fail("uint8_linear: the ", what, " zero point must be 0 to 255, not ", matrix.zero_point, ".");
}

/// How the activations are prepared, and what multiplies dense tiles by them.
struct Route {
  Route(const Call& call, std::int64_t rows) {
    const Int8Kernels& kernels = *call.kernels.int8;
    const bool fits_groups = call.steps <= int_chunks * chunk_steps;
    const bool in_int8 = kernels.interleave != nullptr && (!call.is_sparse || fits_groups);
    method = choose_sparse_method(call, in_int8, rows, chunk_rows);
    const bool is_dense = method == SparseMethod::None || method == SparseMethod::Expanded;
    if (!in_int8) {
      make_span = kernels.make_floats;
      span_bytes = span_columns * sizeof(float);
      dense = call.format_kernels.multiply_floats;
    } else if (is_dense && kernels.multiply_shorts != nullptr) {
      make_span = kernels.make_shorts;
      span_bytes = sizeof(ShortSpan);
      dense = kernels.multiply_shorts;
    } else {
      make_span = kernels.make_bytes;
      span_bytes = sizeof(Int8Span);
      dense = call.format_kernels.multiply_int8;
    }
  }

  SparseMethod method;
  SpanMaker make_span;
  std::int64_t span_bytes;
  Product dense;
};

template <class Output>
class Uint8Pass {
 public:
  Uint8Pass(const Call& call, const ConstUint8Matrix& x, const Output& y, bool relu)
      : call_(call),
        kernels_(*call.kernels.int8),
        x_(x),
        y_(y),
        relu_(relu),
        route_(call, x.rows),
        spans_(divide_up(call.steps, span_steps)),
        row_bytes_(spans_ * route_.span_bytes),
        cuts_(call, x.rows, row_bytes_) {
    thread_local Scratch scratch;
    prepared_ =
        scratch.take<std::uint8_t>(cuts_.batch_rows * row_bytes_ + slack_spans * route_.span_bytes);
    if (route_.method == SparseMethod::Chunks) chunks_.emplace(call, cuts_);
    if (route_.method == SparseMethod::Groups) groups_.emplace(call, cuts_);
  }

  void run() {
    const std::int64_t cycles = task_tiles * 8 * (cuts_.block_rows + 2) * (call_.steps + 1);
    for (first_ = 0; first_ < x_.rows; first_ += cuts_.batch_rows) {
      count_ = std::min(cuts_.batch_rows, x_.rows - first_);
      parallel_for(call_.executor, count_, 40 * spans_, [&](std::int64_t row) { prepare(row); });
      if (groups_) groups_->fill(prepared_, count_);
      parallel_for(
          call_.executor, divide_up(count_, cuts_.block_rows) * cuts_.groups, cycles,
          [&](std::int64_t task) { multiply(task / cuts_.groups, task % cuts_.groups); },
          cuts_.longest_run);
    }
  }

 private:
  static constexpr bool gives_codes = std::is_same_v<Output, Uint8Matrix>;

  [[nodiscard]] int rows_in(std::int64_t block) const {
    return static_cast<int>(std::min(cuts_.block_rows, count_ - block * cuts_.block_rows));
  }

  [[nodiscard]] std::uint8_t* spans_of(std::int64_t block) const {
    return prepared_ + block * cuts_.block_rows * row_bytes_;
  }

  void prepare(std::int64_t row) const {
    const std::int64_t block = row / cuts_.block_rows;
    const std::int64_t in_block = row % cuts_.block_rows;
    const bool in_one_piece = route_.method == SparseMethod::Floats;
    for (std::int64_t span = 0; span < spans_; ++span) {
      const std::int64_t count =
          std::min<std::int64_t>(span_columns, x_.columns - span * span_columns);
      const std::uint8_t* codes =
          x_.data + (first_ + row) * x_.row_stride + span * span_columns * x_.column_stride;
      std::array<std::uint8_t, span_columns> copy;
      if (count < span_columns || x_.column_stride != 1) {
        copy.fill(128);
        for (std::int64_t i = 0; i < count; ++i) copy[i] = codes[i * x_.column_stride];
        codes = copy.data();
      }
      const std::int64_t place =
          in_one_piece ? in_block * spans_ + span : span * rows_in(block) + in_block;
      route_.make_span(codes, spans_of(block) + place * route_.span_bytes);
    }
    if (chunks_) chunks_->fill(row, spans_of(block) + in_block * route_.span_bytes, rows_in(block));
  }

  void multiply(std::int64_t block, std::int64_t group) const {
    const std::int64_t count = rows_in(block) * task_outputs;
    thread_local Scratch scratch;
    auto* sums = scratch.take<float>(2 * count);
    auto* totals = reinterpret_cast<std::uint32_t*>(sums + count);
    const TaskTiles tiles = cuts_.tiles_of(call_, group);
    Task task = call_.task(tiles, spans_of(block), rows_in(block), sums);
    std::vector<std::int64_t> spilled;
    if (groups_) {
      task.sums = sums + count;
      groups_->multiply(task, block, true);
    } else {
      std::fill_n(sums, 2 * count, 0.0F);
      for (std::int64_t chunk = 0; chunk < chunks_of(task); ++chunk) {
        multiply_chunk(task, block, chunk);
        kernels_.flush(sums, task.rows, totals);
        if (chunks_of(task) > int_chunks) spill(totals, count, spilled);
      }
    }
    const OutputTerms terms = terms_of(tiles);
    if (spilled.empty()) kernels_.apply(totals, task.rows, terms, sums);
    for (std::int64_t i = 0; i < std::ssize(spilled); ++i) {
      const auto lane = static_cast<int>(i % task_outputs);
      const std::int64_t sum = spilled[i] + correction(tiles, lane);
      sums[i] = (static_cast<float>(sum) + terms.offsets[lane]) * terms.factors[lane];
    }
    store(sums, tiles, first_ + block * cuts_.block_rows, task.rows);
  }

  void multiply_chunk(const Task& task, std::int64_t block, std::int64_t chunk) const {
    if (chunks_)
      return chunks_->multiply(chunk_of(call_, task, chunk, 0), block * cuts_.block_rows, chunk);
    if (route_.method == SparseMethod::Floats) {
      return kernels_.multiply_sparse_floats(
          chunk_of(call_, task, chunk, chunk_columns * sizeof(float)), spans_ * span_columns);
    }
    const Task part = chunk_of(call_, task, chunk, chunk_spans * task.rows * route_.span_bytes);
    route_.dense(call_.is_sparse ? expanded(part) : part);
  }

  static void spill(std::uint32_t* totals, std::int64_t count, std::vector<std::int64_t>& wide) {
    wide.resize(count);
    for (std::int64_t i = 0; i < count; ++i)
      wide[i] += static_cast<std::int32_t>(std::exchange(totals[i], 0));
  }

  [[nodiscard]] std::int64_t correction(const TaskTiles& tiles, int lane) const {
    if (lane >= tiles.count * tile_rows) return 0;
    const std::int64_t sum = call_.head(tiles[lane / tile_rows]).sums[lane % tile_rows];
    return (128 - x_.zero_point) * sum;
  }

  /// Codes follow PyTorch's order of operations, to get its bits.
  [[nodiscard]] OutputTerms terms_of(const TaskTiles& tiles) const {
    OutputTerms terms{};
    for (int tile = 0; tile < tiles.count; ++tile) {
      const auto [begin, count, skipped] = call_.outputs_of(tiles[tile], 1);
      std::array<float, tile_rows> bias{};
      if (gives_codes) call_.read_bias(begin, count, bias.data() + skipped);
      for (int i = 0, lane = tile * tile_rows; i < tile_rows; ++i, ++lane) {
        const float unit = x_.scale * (call_.head(tiles[tile]).scales[i] * call_.scale);
        terms.corrections[lane] = static_cast<std::uint32_t>(correction(tiles, lane));
        terms.factors[lane] = unit;
        if constexpr (gives_codes) {
          if (std::isnan(bias[i])) fail("uint8_linear: the bias holds NaN, which has no code.");
          // With a unit of zero, or nearly so, the bias is all that counts.
          const bool is_usual = std::isfinite(bias[i] / unit);
          terms.offsets[lane] = is_usual ? bias[i] / unit : bias[i] / y_.scale * 0x1p80F;
          terms.factors[lane] = is_usual ? unit / y_.scale : 0x1p-80F;
        }
      }
    }
    return terms;
  }

  void store(float* sums, const TaskTiles& tiles, std::int64_t first_row, int rows) const {
    auto* codes = reinterpret_cast<std::uint8_t*>(sums + rows * task_outputs);
    if constexpr (gives_codes) {
      for (std::int64_t i = 0; i < rows * task_outputs; i += task_outputs)
        kernels_.requantize(sums + i, y_.zero_point, relu_ ? y_.zero_point : 0, codes + i);
    }
    for (int tile = 0; tile < tiles.count; tile += tiles.run()) {
      const auto [begin, count, skipped] = call_.outputs_of(tiles[tile], tiles.run());
      std::array<float, task_outputs> bias{};
      if (!gives_codes) call_.read_bias(begin, count, bias.data());
      for (int row = 0; row < rows; ++row) {
        const std::int64_t first = row * task_outputs + tile * tile_rows + skipped;
        if constexpr (gives_codes) {
          store_codes(codes + first, count, first_row + row, begin);
        } else {
          // max(sum + bias, 0) is max(sum, -bias) + bias.
          for (int i = 0; relu_ && i < count; ++i)
            sums[first + i] = std::max(sums[first + i], -bias[i]);
          call_.kernels.finish(
              sums + first, 1, bias.data(),
              {address_of(y_, first_row + row, begin), count, y_.type, y_.column_stride});
        }
      }
    }
  }

  void store_codes(const std::uint8_t* codes, int count, std::int64_t row,
                   std::int64_t column) const {
    std::uint8_t* target = y_.data + row * y_.row_stride + column * y_.column_stride;
    if (count == task_outputs && y_.column_stride == 1) {
      std::copy_n(codes, task_outputs, target);
    } else {
      for (int i = 0; i < count; ++i) target[i * y_.column_stride] = codes[i];
    }
  }

  const Call& call_;
  const Int8Kernels& kernels_;
  const ConstUint8Matrix& x_;
  const Output& y_;
  bool relu_;
  Route route_;
  std::int64_t spans_;
  std::int64_t row_bytes_;
  Cuts cuts_;
  std::optional<Chunks> chunks_;
  std::optional<Groups> groups_;
  std::uint8_t* prepared_;

  // The present batch.
  std::int64_t first_ = 0;
  std::int64_t count_ = 0;
};

template <class Output>
void multiply(const ConstUint8Matrix& x, const Weight& weight, const Output& y,
              const Uint8Options& options, const Executor& executor) {
  if (!weight.format().has_row_scales()) {
    fail("uint8_linear: the weight must be in int8 or sparse_int8, not ", weight.format().name(),
         ".");
  }
  check_is_bare("uint8_linear", weight);
  check_quantization("input", x);
  const ConstMatrix x_sizes{nullptr, x.rows, x.columns};
  const Matrix y_sizes{nullptr, y.rows, y.columns};
  const LinearOptions common{.bias = options.bias, .backend = options.backend};
  check_sizes("uint8_linear", x_sizes, weight, false, y_sizes, common);
  if (y.rows == 0 || y.columns == 0) return;
  // The tiles' heads hold the sums of whole rows.
  const bool has_whole_rows = weight.columns() == weight.stored_columns();
  const Weight whole = has_whole_rows ? weight : weight.converted(weight.format(), executor);
  const Call call(x_sizes, whole, false, y_sizes, common, executor);
  Uint8Pass<Output>(call, x, y, options.relu).run();
}

}  // namespace

void uint8_linear(ConstUint8Matrix x, const Weight& weight, Uint8Matrix y,
                  const Uint8Options& options, const Executor& executor) {
  check_quantization("output", y);
  multiply(x, weight, y, options, executor);
}

void uint8_linear(ConstUint8Matrix x, const Weight& weight, Matrix y, const Uint8Options& options,
                  const Executor& executor) {
  multiply(x, weight, y, options, executor);
}

}  // namespace packmul
