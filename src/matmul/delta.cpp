// A dense GEMV or GEMM, on the kernels that serve the factors of adapters.

#include "matmul/delta.hpp"

#include <algorithm>
#include <array>

#include "matmul/factors.hpp"
#include "runtime/arithmetic.hpp"
#include "runtime/parallel.hpp"
#include "runtime/scratch.hpp"
#include "runtime/wide_vectors.hpp"

namespace packmul {
namespace {

constexpr std::int64_t most_batch_rows = 512;

/// A GEMV by columns takes so many outputs, and so many inputs at a time.
constexpr int strip_outputs = 512;
constexpr int strip_inputs = 4;
using Strip = std::array<float, strip_outputs>;

PACKMUL_WIDE_VECTORS void add_strips(const Strip* __restrict weights, const float* __restrict x,
                                     float* __restrict sums) {
  for (int i = 0; i < strip_outputs; ++i) {
    sums[i] += (weights[0][i] * x[0] + weights[1][i] * x[1]) +
               (weights[2][i] * x[2] + weights[3][i] * x[3]);
  }
}

class DenseProduct {
 public:
  DenseProduct(const ConstMatrix& x, const ConstMatrix& delta, const BackendKernels& kernels)
      : x_(x),
        delta_(delta),
        kernels_(kernels),
        is_gemv_(x.rows <= most_dot_rows),
        in_bfloats_(!is_gemv_ && x.type == DType::BFloat16 && delta.type == DType::BFloat16 &&
                    kernels.prepare_bfloats != nullptr),
        columns_(round_up(x.columns, step_columns)),
        spans_(divide_up(columns_, span_columns)),
        span_bytes_(span_columns * size_of(in_bfloats_ ? DType::BFloat16 : DType::Float32)) {}

  /// y starts as zeros.
  void run(float* y, const Executor& executor) {
    thread_local Scratch scratch;
    for (std::int64_t first = 0; first < x_.rows; first += most_batch_rows) {
      rows_ = static_cast<int>(std::min(most_batch_rows, x_.rows - first));
      prepared_ = scratch.take<std::uint8_t>((rows_ * spans_ + slack_spans) * span_bytes_);
      parallel_for(executor, rows_, columns_ / 2 + 100,
                   [&](std::int64_t row) { prepare(first + row, row); });
      const bool by_columns = is_gemv_ && delta_.row_stride == 1 && delta_.column_stride != 1;
      const std::int64_t width = by_columns ? strip_outputs : task_outputs;
      const auto task = by_columns ? &DenseProduct::gemv_by_columns : &DenseProduct::multiply;
      parallel_for(executor, divide_up(delta_.rows, width), width / 16 * columns_ * (rows_ + 2),
                   [&](std::int64_t i) { (this->*task)(i * width, y + first * delta_.rows); });
    }
  }

 private:
  void prepare(std::int64_t from, std::int64_t row) {
    thread_local Scratch scratch;
    auto* values = scratch.take<float>(columns_ + spans_ * tile_rows);
    kernels_.widen(part_of_row(x_, from, 0, x_.columns), values);
    std::fill(values + x_.columns, values + columns_, 0.0F);
    gains_[row] = (in_bfloats_ ? kernels_.prepare_bfloats : kernels_.prepare_floats)(
        {values, columns_ / step_columns, prepared_ + row * span_bytes_, rows_});
  }

  void multiply(std::int64_t first_output, float* y) const {
    thread_local Scratch scratch;
    auto* sums = scratch.take<float>(rows_ * task_outputs + tile_rows);
    std::fill_n(sums, rows_ * task_outputs, 0.0F);
    const std::int64_t count = std::min<std::int64_t>(task_outputs, delta_.rows - first_output);
    const auto tiles = static_cast<int>(divide_up(count, tile_rows));
    (this->*(is_gemv_ ? &DenseProduct::gemv : &DenseProduct::gemm))(first_output, tiles, sums);
    for (int row = 0; row < rows_; ++row) {
      const float* own = sums + row * task_outputs;
      std::transform(own, own + count, y + row * delta_.rows + first_output,
                     [gain = gains_[row]](float sum) { return sum * gain; });
    }
  }

  /// Where an input's weights lie side by side, each output gets a lane and nothing is transposed.
  void gemv_by_columns(std::int64_t first_output, float* y) const {
    const ConstMatrix columns = transposed(delta_);
    const std::int64_t count = std::min<std::int64_t>(strip_outputs, delta_.rows - first_output);
    alignas(line_bytes) std::array<Strip, strip_inputs> weights{};
    alignas(line_bytes) std::array<Strip, most_dot_rows> sums;
    // Each span has sums of its own, since one long chain of additions would lose digits.
    for (std::int64_t span = 0; span < spans_; ++span) {
      const auto* x = static_cast<const float*>(activations(span));
      std::fill_n(sums.begin(), rows_, Strip{});
      for (int first = 0; first < columns_in(span); first += strip_inputs) {
        for (int i = 0; i < strip_inputs; ++i) {
          if (const std::int64_t input = span * span_columns + first + i; input < columns.rows) {
            kernels_.widen(part_of_row(columns, input, first_output, count), weights[i].data());
          } else {
            weights[i] = {};
          }
        }
        for (int row = 0; row < rows_; ++row)
          add_strips(weights.data(), x + row * span_columns + first, sums[row].data());
      }
      for (int row = 0; row < rows_; ++row) {
        float* outputs = y + row * delta_.rows + first_output;
        for (int i = 0; i < count; ++i) outputs[i] += sums[row][i] * gains_[row];
      }
    }
  }

  void gemv(std::int64_t first_output, int tiles, float* sums) const {
    TileValues copy;
    for (int tile = 0; tile < tiles; ++tile) {
      for (std::int64_t span = 0; span < spans_; ++span) {
        kernels_.add_dots(tile_at(first_output + tile * tile_rows, span, copy),
                          static_cast<const float*>(activations(span)), span_columns, rows_,
                          sums + tile * tile_rows);
      }
    }
  }

  void gemm(std::int64_t first_output, int tiles, float* sums) const {
    const DenseKernels& dense = (in_bfloats_ ? kernels_.bfloat_panels : kernels_.float_panels).down;
    thread_local Scratch scratch;
    auto* panels = scratch.take<std::uint8_t>(task_tiles * (tile_rows * span_bytes_ + line_bytes));
    TileValues copy;
    for (std::int64_t span = 0; span < spans_; ++span) {
      for (int tile = 0; tile < round_up(tiles, 2); ++tile)
        dense.pack(tile_at(first_output + tile * tile_rows, span, copy), tile, panels);
      dense.multiply(
          {panels, tiles, columns_in(span), activations(span), rows_, sums, kernels_.use_amx});
    }
  }

  [[nodiscard]] int columns_in(std::int64_t span) const {
    return static_cast<int>(std::min<std::int64_t>(span_columns, columns_ - span * span_columns));
  }

  [[nodiscard]] DenseTile tile_at(std::int64_t output, std::int64_t span, TileValues& copy) const {
    return tile_of(kernels_, delta_, output, span * span_columns, columns_in(span), copy);
  }

  [[nodiscard]] const void* activations(std::int64_t span) const {
    return prepared_ + span * rows_ * span_bytes_;
  }

  const ConstMatrix& x_;
  const ConstMatrix& delta_;
  const BackendKernels& kernels_;
  bool is_gemv_;
  bool in_bfloats_;
  std::int64_t columns_;
  std::int64_t spans_;
  std::int64_t span_bytes_;

  // The present batch.
  int rows_ = 0;
  std::uint8_t* prepared_ = nullptr;  // [span][row]
  std::array<float, most_batch_rows> gains_{};
};

}  // namespace

std::vector<float> multiply_delta(const ConstMatrix& x, const ConstMatrix& delta,
                                  const BackendKernels& kernels, const Executor& executor) {
  std::vector<float> y(x.rows * delta.rows);
  if (x.columns > 0) DenseProduct(x, delta, kernels).run(y.data(), executor);
  return y;
}

}  // namespace packmul
